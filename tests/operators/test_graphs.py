"""The example's operators under torch's compilers, alone and in a model."""

import copy
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from support.operators import define
from tools import cxx


@pytest.fixture
def example():
    """With the tests' own build of the kernels, which needs no ninja."""
    import tvm_ffi

    module = cxx.load_module("operators", cxx.ROOT / "examples/operators/kernel_operators.py")
    library = cxx.shared(cxx.ROOT / "examples/operators/kernels.cpp", cxx.tvm_ffi_flags())
    module.kernels = lambda: tvm_ffi.load_module(str(library))
    return module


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
    }
    assert set(samples) == {n for n, v in vars(example).items() if hasattr(v, "register_fake")}
    for name, arguments in samples.items():
        assert set(torch.library.opcheck(getattr(example, name), arguments).values()) == {"SUCCESS"}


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
        callers.append(sys._getframe(2).f_code.co_name)

    def function(x, weight):
        example.rmsnorm_(out := torch.empty_like(x), x, weight)
        mark(out)
        return example.silu(out)

    callers, mark = [], define(mark_, mutates_args=["out"])
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows, width in ((3, 8), (5, 16)):
            x, weight = torch.randn(rows, width), torch.randn(width)
            expected = torch.nn.functional.silu(
                torch.nn.functional.rms_norm(x, [width], weight, 1e-6)
            )
            torch.testing.assert_close(compiled(x, weight), expected)
    assert callers[-1] == "call"  # Inductor's own function


@pytest.mark.once
@pytest.mark.parametrize("form", ["eager", "compiled", "exported"])
def test_a_llama_has_the_same_logits_and_gradients(example, form):
    import transformers

    class Norm(torch.nn.Module):
        def __init__(self, original):
            super().__init__()
            self.weight, self.eps = original.weight, original.variance_epsilon

        def forward(self, x):
            return example.rmsnorm(x, self.weight, self.eps)

    class Activation(torch.nn.Module):
        def forward(self, x):
            return example.silu(x)

    class Logits(torch.nn.Module):
        def __init__(self, llama):
            super().__init__()
            self.llama = llama

        def forward(self, tokens):
            return self.llama(tokens, use_cache=False).logits

    def results(model):
        logits = model(tokens)
        logits.square().mean().backward()
        return logits, [parameter.grad for _, parameter in sorted(model.named_parameters())]

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    original, tokens = Logits(transformers.LlamaForCausalLM(config)), torch.randint(50, (2, 7))
    for parameter in original.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ours = copy.deepcopy(original)
    for module in list(ours.modules()):
        for name, child in module.named_children():
            if type(child).__name__ == "LlamaRMSNorm":
                setattr(module, name, Norm(child))
            elif name == "act_fn":
                setattr(module, name, Activation())
    if form == "compiled":
        ours = torch.compile(ours, fullgraph=True, dynamic=True)
    elif form == "exported":
        program = torch.export.export(ours, (tokens,))
        assert len(targets(program.graph)) == 4
        ours = program.module()
    torch.testing.assert_close(results(ours), results(original), atol=1e-5, rtol=1e-4)
    if form != "compiled":  # which would compile again
        with torch.no_grad():
            torch.testing.assert_close(ours(tokens), original(tokens), atol=1e-5, rtol=1e-4)
