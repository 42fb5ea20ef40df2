"""The example's operators under torch's compilers, alone and in a model."""

import json
import types

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks import llama
from support.operators import define
from torch_dlpack_ext import profile


@pytest.fixture
def example():
    return llama.example()


def targets(graph):
    return [str(node.target) for node in graph.nodes if "example" in str(node.target)]


def test_opcheck_passes_on_every_example(example):
    x, weight = torch.randn(3, 8), torch.randn(8)
    trained = [each.clone().requires_grad_() for each in (x, weight)]
    samples = {
        "rmsnorm_": (torch.empty(3, 8), x, weight),
        "rmsnorm": (*trained, 1e-6),
        "silu": (trained[0],),
        "silu_backward": (x.clone(), x),
        "rotary_": (torch.randn(1, 3, 8), torch.randn(1, 3, 4), *torch.randn(2, 3, 2).clone()),
    }
    assert set(samples) == {n for n, v in vars(example).items() if hasattr(v, "register_fake")}
    for name, arguments in samples.items():
        assert set(torch.library.opcheck(getattr(example, name), arguments).values()) == {"SUCCESS"}


def test_every_example_has_the_right_first_and_second_derivatives(example):
    def written(x, weight):
        example.rmsnorm_(out := torch.empty_like(x), x, weight)
        return out

    def rotated(query, key):
        example.rotary_(query := query * 1, key := key * 1, angles.cos(), angles.sin())
        return query, key

    x, other = torch.randn(2, 1, 3, 4, dtype=torch.double)
    angles = torch.randn(3, 2, dtype=torch.double)
    for function, inputs in (
        (lambda x, weight: example.rmsnorm(x, weight, 1e-6), (x, other[0, 0])),
        (written, (x, other[0, 0])),
        (example.silu, (x,)),
        (example.silu_backward, (other, x)),
        (rotated, (x, other)),
    ):
        leaves = [each.clone().requires_grad_() for each in inputs]
        checks = {}
        if function not in (written, rotated):
            checks = {"check_batched_grad": True}
            forward = {"check_forward_ad": True, "check_batched_forward_grad": True}
            assert torch.autograd.gradcheck(function, leaves, **checks, **forward)
            checks["check_fwd_over_rev"] = True
        else:
            assert torch.autograd.gradcheck(function, leaves)
        assert torch.autograd.gradgradcheck(function, leaves, **checks)


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_llama_has_the_same_gradients_for_each_sample(example):
    def rotary_(query, key, cos, sin):
        for each in (query, key):
            first, second = each.unflatten(-1, (-1, 2, cos.shape[-1])).unbind(-2)
            angles = cos[:, None], sin[:, None]
            turned = first * angles[0] - second * angles[1], second * angles[0] + first * angles[1]
            each.copy_(torch.stack(turned, -2).flatten(-3))

    def gradients(model):
        def loss(weights, sample):
            logits = torch.func.functional_call(model, weights, sample[None, :-1])
            return torch.nn.functional.cross_entropy(logits[0], sample[1:])

        weights = {name: each.detach() for name, each in model.named_parameters()}
        return torch.vmap(torch.func.grad(loss), (None, 0))(weights, tokens)

    original = llama.Logits(llama.small_llama(2, 32)).double()
    tokens = torch.randint(50, (3, 8))
    operators = types.SimpleNamespace(rmsnorm=example.rmsnorm, silu=example.silu, rotary_=rotary_)
    expected = gradients(original)
    # The original's norm rounds to float32.
    torch.testing.assert_close(
        gradients(llama.with_kernels(original, operators)), expected, atol=1e-5, rtol=1e-4
    )
    head = expected["llama.lm_head.weight"]
    assert (head[0] - head[1]).abs().max() > 0.01


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_keeps_the_kernel(example, mode):
    graph = make_fx(lambda x: example.silu(x + 1), tracing_mode=mode)(torch.ones(2))
    assert targets(graph.graph) == ["example.silu.default"]


def test_dynamo_takes_the_operator_into_a_full_graph(example):
    def function(x):
        example.rmsnorm_(out := torch.empty_like(x), x, torch.ones(x.shape[1]))
        return example.silu(out)

    def backend(module, _):
        graphs.append(targets(module.graph))
        return module

    graphs, x = [], torch.randn(3, 8)
    assert torch.equal(torch.compile(function, backend=backend, fullgraph=True)(x), function(x))
    assert graphs == [["example.rmsnorm_.default", "example.silu.default"]]


@pytest.mark.once
def test_inductor_with_dynamic_shapes_calls_the_kernel_directly(example):
    def mark_(out: torch.Tensor) -> None:
        pass

    def function(x, weight):
        example.rmsnorm_(out := torch.empty_like(x), x, weight)
        mark(out)
        return example.silu(out)

    mark = define(mark_, mutates_args=["out"])
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows, width in ((3, 8), (5, 16)):
            x, weight = torch.randn(rows, width), torch.randn(width)
            expected = torch.nn.functional.silu(
                torch.nn.functional.rms_norm(x, [width], weight, 1e-6)
            )
            torch.testing.assert_close(compiled(x, weight), expected)
    with profile() as result:
        compiled(x, weight)
    rows = json.loads(result.to_json())["operators"]
    assert [row["direct_share"] for row in rows if "::" in row["operator"]] == [1] * 3


@pytest.mark.once
@pytest.mark.parametrize(
    "form", ["eager", pytest.param("compiled", marks=pytest.mark.slow), "exported"]
)
def test_a_llama_trains_to_the_same_weights(example, form):
    def trained(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            llama.train_step(model, optimizer, tokens)
        return [parameter for _, parameter in sorted(model.named_parameters())]

    original, tokens = llama.Logits(llama.small_llama(1, 32)), torch.randint(50, (2, 8))
    ours, untrained = llama.with_kernels(original, example), original.llama.lm_head.weight.clone()
    if form == "compiled":
        ours = torch.compile(ours, fullgraph=True, dynamic=True)
    elif form == "exported":
        program = torch.export.export(ours, (tokens[:, :-1],))
        assert len(targets(program.graph)) == 5
        ours = program.module()
    torch.testing.assert_close(trained(ours), trained(original), atol=1e-5, rtol=1e-4)
    assert (original.llama.lm_head.weight - untrained).abs().max() > 0.01
    if form != "compiled":  # which would compile again
        with torch.no_grad():
            torch.testing.assert_close(
                ours(tokens[:, 1:]), original(tokens[:, 1:]), atol=1e-4, rtol=1e-4
            )
