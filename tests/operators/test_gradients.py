"""The gradient route: `ctx` and the node are all that they are with torch's custom_op."""

import gc
import threading
import weakref

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from support import SANITIZED, needs_torch, run_python
from support.operators import (
    define,
    leaf,
    need_library,
    python_frames_of,
    route_of,
    through_dispatcher,
)
from torch_dlpack_ext import accelerate, custom_op
from torch_dlpack_ext.conformance._raw import resident_bytes


def save_all(ctx, inputs, output):
    ctx.save_for_backward(*inputs, output)


def cube(x: Tensor) -> Tensor:
    return x * x * x


def cube_gradient(ctx, gradient):
    x, result = ctx.saved_tensors
    return gradient * 3 * result / x


@pytest.fixture(params=["gradient", "registered", "accelerated"])
def make(request):
    """Defines an operator with its formula, and returns a function that calls it on one route."""

    def make(kernel, backward, setup=None, **options):
        how = torch.library.custom_op if request.param == "accelerated" else custom_op
        operator = how("graded::op", kernel, mutates_args=(), **options)
        operator.register_autograd(backward, setup_context=setup)
        return through_dispatcher(operator) if request.param == "registered" else operator

    with accelerate("graded"):
        yield make


def test_a_forward_runs_no_python_but_the_users():
    operator, x = define(cube), leaf(2)
    operator.register_autograd(cube_gradient, setup_context=lambda ctx, inputs, output: None)
    assert route_of(operator, x) == "gradient"
    assert python_frames_of(lambda: operator(x)) == ["cube", "<lambda>"]


def test_an_accelerated_operator_takes_the_route_and_follows_its_formula():
    operator, x = torch.library.custom_op("graded::op", cube, mutates_args=()), leaf(1)
    with accelerate("graded"):
        assert route_of(operator, x) == "gradient"
        result = operator(x)
        with pytest.raises(RuntimeError, match="no autograd formula"):
            result.backward(retain_graph=True)
        operator.register_autograd(lambda _, gradient: gradient * 7)
        result.backward()
    assert x.grad.item() == 7


def test_first_second_and_batched_derivatives(make):
    operator = make(cube, cube_gradient, save_all)
    assert torch.autograd.gradcheck(operator, leaf(3), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(operator, leaf(3), check_batched_grad=True)


def test_saved_tensors_are_checked_hooked_and_released(make):
    operator, x, packed = make(cube, cube_gradient, save_all), leaf(1), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        result = operator(x)
    assert len(packed) == 2
    result.backward(retain_graph=True)
    result.backward()
    assert x.grad.item() == 2 * 3 * 0.25
    with pytest.raises(RuntimeError, match="second time"):
        result.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        operator(x).add_(1).backward()


@pytest.mark.parametrize("materialize", [True, False])
def test_optional_tensors_lists_keywords_and_several_results(make, materialize):
    def kernel(x, bias, others, *, scale):
        return x * scale, x + 1, x + 2, [each * 2 for each in others], x.long(), 7

    def setup(ctx, inputs, keyword_only_inputs, output):
        ctx.scale = keyword_only_inputs["scale"]
        ctx.mark_non_differentiable(output[2])
        ctx.set_materialize_grads(materialize)

    def backward(ctx, used, unused, marked, for_others, integers, number):
        seen.extend([ctx.needs_input_grad, unused is None, number])
        return (
            used * ctx.scale,
            None,
            [each * 2 if each is not None else None for each in for_others],
        )

    schema = (
        "(Tensor x, Tensor? bias, Tensor[] others, *, float scale) -> "
        "(Tensor, Tensor, Tensor, Tensor[], Tensor, int)"
    )
    seen, x, other = [], leaf(1), leaf(1)
    results = make(kernel, backward, setup, schema=schema)(x, None, [x.detach(), other], scale=3)
    assert [r.requires_grad for r in results[:3]] == [True, True, False] and results[5] == 7
    (results[0] + results[3][1]).backward()
    assert (x.grad.item(), other.grad.item()) == (3, 2)
    assert seen == [(True, False, [False, True]), not materialize, None]


@pytest.mark.parametrize("first", ["Tensor", "Tensor[]"])
def test_setup_context_sees_what_it_would_in_torch(make, first):
    seen = []

    def kernel(x, w, sizes, bias=None):
        sizes.reverse()
        return w * 2

    def setup(ctx, inputs, output):
        seen.extend([inputs[2], ctx.needs_input_grad])

    x = torch.ones(1) if first == "Tensor" else [torch.ones(1)] * 2
    schema = f"({first} x, Tensor w, int[] sizes, Tensor? bias=None) -> Tensor"
    make(kernel, lambda ctx, gradient: None, setup, schema=schema)(x, leaf(1), [1, 2])
    assert seen == [[1, 2], (*[False] * len(x), True, False, False)]


def test_a_formula_may_return_an_empty_list_for_one(make):
    schema = "(Tensor[] xs, int[] dims) -> Tensor"
    operator = make(lambda xs, dims: xs[0] * 2, lambda ctx, g: ([g * 2], []), schema=schema)
    assert torch.autograd.grad(operator([x := leaf(1)], []), x)[0].item() == 2


def test_the_same_without_lists(make):
    def setup(ctx, inputs, keyword_only_inputs, output):
        seen.append((inputs[1:], keyword_only_inputs))
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    def backward(ctx, used, marked, unused, number):
        seen.append((ctx.needs_input_grad, marked, unused, number))
        return used * 3, None

    schema = "(Tensor x, Tensor? b, int n=4, *, bool on=True) -> (Tensor, Tensor, Tensor, int)"
    seen, x = [], leaf(1)
    results = make(lambda x, *_, **k: (x * 3, x + 1, x + 2, 7), backward, setup, schema=schema)(
        x, None
    )
    results[0].backward()
    assert (x.grad.item(), results[1].requires_grad, results[3]) == (3, False, 7)
    assert seen == [((None, 4), {"on": True}), ((True, False), None, None, None)]


@pytest.mark.filterwarnings("ignore")
def test_the_node_has_torchs_name_and_takes_hooks(make):
    name, x = "GeneratedBackwardFor_graded_op_defaultBackward", leaf(1)
    operator = make(cube, lambda ctx, gradient: gradient * ctx.factor)
    (result := operator(x)).grad_fn.factor = 1
    result.grad_fn.register_prehook(lambda outputs: (outputs[0] * 2,))
    result.grad_fn.register_hook(lambda inputs, _: (inputs[0] * 5, *inputs[1:]))
    with torch.autograd.profiler.profile() as profile:
        result.backward()
    assert x.grad.item() == 10 and name in {event.name for event in profile.function_events}
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match=f"{name}.* nan"):
        (result := operator(x)).grad_fn.factor = float("nan")
        result.backward()


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(make, reentrant):
    operator, x = make(cube, cube_gradient, save_all), leaf(1)
    checkpoint(lambda x: operator(operator(x)), x, use_reentrant=reentrant).backward()
    assert x.grad.item() == pytest.approx(9 * 0.5**8)


@needs_torch("2.9")
@pytest.mark.parametrize("with_list", [False, True])
def test_compiled_autograd_after_an_eager_forward(make, with_list):
    def compiler(graph):
        graphs.append(graph)
        return torch.compile(graph, backend="eager")

    graphs, x = [], leaf(1)
    if with_list:
        schema = "(Tensor[] xs) -> Tensor"
        result = make(lambda xs: xs[0] * 3, lambda _, g: [g * 0.75], schema=schema)([x])
    else:
        result = make(cube, cube_gradient, save_all)(x)
    with torch._dynamo.compiled_autograd._enable(compiler):
        result.backward()
    assert x.grad.item() == 0.75 and len(graphs) == 1


@pytest.mark.once
@pytest.mark.linux
def test_distributed_data_parallel(tmp_path):
    run_python(f"""
        import os, torch, torch.distributed as dist, torch_dlpack_ext
        @torch_dlpack_ext.custom_op("my::mul", mutates_args=())
        def mul(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
            return x * w
        mul.register_autograd(
            lambda ctx, g: (None, g * ctx.saved_tensors[0]),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
        )
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.used, self.unused = (torch.nn.Parameter(torch.ones(1)) for _ in range(2))
            def forward(self, x):
                assert torch_dlpack_ext.explain(mul, x, self.used).route == "gradient"
                return mul(x, self.used)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        rank = int((child := os.fork()) == 0)
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(Model(), find_unused_parameters=True)
        model(torch.tensor([2.0 + 2 * rank])).backward()
        is_right = model.module.used.grad.item() == 3
        dist.barrier()
        # Gloo sometimes aborts a normal exit.
        os._exit(not is_right or (rank == 0 and os.waitpid(child, 0)[1] != 0))
    """)


def test_a_saved_result_makes_no_cycle(make):
    operator = make(cube, cube_gradient, save_all)
    operator(leaf(1))
    gc.disable()
    result = operator(leaf(1))
    alive = [weakref.ref(result), weakref.ref(result.grad_fn)]
    del result
    assert [each() for each in alive] == [None, None]


@pytest.mark.skipif(SANITIZED, reason="too slow")
def test_a_very_long_graph_is_freed_on_a_small_stack():
    def work():
        result = leaf(1)
        first.append(weakref.ref(result))
        for _ in range(100_000):
            result = operator(result)

    operator, first = define(lambda x: x.clone(), schema="(Tensor x) -> Tensor"), []
    operator.register_autograd(lambda _, gradient: gradient, setup_context=save_all)
    threading.stack_size(2 << 20)
    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert first[0]() is None


@pytest.mark.slow
def test_a_million_steps_leak_nothing():
    def train(chains):
        for _ in range(chains):
            result = x
            for _ in range(50):
                result = operator(result)
                in_place(result)
            result.backward(gradient)
        return resident_bytes()

    def save_input(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    options = {"schema": "(Tensor(a!) out, Tensor x) -> ()", "outputs": {"out": "x"}}
    operator, x, gradient = define(lambda out, x: None, **options), leaf(1), leaf(1).detach()
    operator.register_autograd(lambda _, gradient: gradient, setup_context=save_input)
    in_place = define(lambda x: None, schema="(Tensor(a!) x) -> ()", mutates_args=["x"])
    in_place.register_autograd(lambda _, gradient: gradient)
    before = train(500)
    assert train(10_000) - before < 1 << 20


def test_only_the_operator_may_run_its_forward():
    need_library()
    operator = define(cube)
    node = operator(leaf(1)).grad_fn
    with pytest.raises(RuntimeError, match="call the operator"):
        node._forward_cls.forward(node, leaf(1))
