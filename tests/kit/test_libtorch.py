"""dlx/libtorch.h inside this process, where torch.ops can call what it has registered."""

import re

import pytest
import torch
import tvm_ffi

from support import multiply_add_path
from support.declared import (
    DAMAGED,
    CppError,
    call_in_cpp,
    kernels_path,
    listing,
    load_in_cpp,
    module_declaring,
)
from support.special import negated, shrunk
from torch_dlpack_ext import custom_op, load_operators

pytestmark = pytest.mark.once
X = torch.arange(6.0).reshape(2, 3)
ONES = torch.ones
SUMMING = {"name": "f", "schema": "(Tensor x) -> float"}


@pytest.fixture
def ops():
    return load_in_cpp("cpp", kernels_path())


def operator_for(schema, function=lambda *_: None, **members):
    text = listing({"name": "f", "schema": schema, **members})
    return load_in_cpp("cpp", module_declaring(text, function)).f


def test_both_languages_define_the_same_schemas(ops):
    for name, ours in vars(load_operators("python", kernels_path())).items():
        schema = str(ours._opoverload._schema).replace("python::", "cpp::")
        assert str(getattr(ops, name).default._schema) == schema


def test_outputs_shapes_and_defaults(ops):
    assert torch.equal(ops.scale(X), 2 * X)
    values, columns = ops.first(X, k=2)
    assert (values.tolist(), columns.tolist()) == ([[0, 1], [3, 4]], [[0, 1]] * 2)
    assert columns.dtype == torch.long and values.resize_(100).numel() == 100
    with pytest.raises(RuntimeError, match=r"^cpp::first\(\): x has 3 .* k\+rest cannot be"):
        ops.first(X, 4)


def test_typed_kernels(ops):
    x = X.half()
    assert torch.equal(ops.affine(x[:, :2], x[1, :2], scale=2), 2 * x[:, :2] + x[1, :2])
    values, total = ops.head(X, 2, n=1)
    assert (values.tolist(), total.item()) == ([[1, 2], [4, 5]], 4)
    assert ops.affine(ONES(0, 3)).shape == (0, 3)
    assert ops.echo(X[0, 0], 3, True, "a") == (3, True, "a", [1, 2], None)
    with pytest.raises(RuntimeError, match=r"affine\(\): x has dtype float64"):
        ops.affine(X.double())


@pytest.mark.parametrize(
    ("shapes", "x", "k"),
    [
        ({"x": "*rows 2*width", "y": "width *rows"}, (3, 4, 8), 1),
        ({"x": "*rows 2*width", "y": "width *rows"}, (3, 7), 1),
        ({"x": "_ ... n", "y": "(n + k - 1)//k 3"}, (1, 2, 3, 10), 4),
        ({"x": "_ ... n", "y": "(n + k - 1)//k 3"}, (1, 2), 0),
        ({"x": "_ ... n", "y": "n"}, (2,), 1),
        ({"x": "n *_inner n", "y": "n-k"}, (2, 5, 2), 3),
        ({"x": "n *_inner n", "y": "n-k"}, (2, 5, 3), 1),
        ({"x": "größe _unused 2", "y": ""}, (4, 1, 2), 1),
        ({"x": "k*heads", "y": "heads k"}, (12,), -1),
        ({"x": "k*heads", "y": "heads k"}, (12,), 3),
    ],
    ids=str,
)
def test_shapes_are_read_as_in_python(shapes, x, k):
    def outcome(operator):
        try:
            return operator(ONES(x), k).shape
        except (RuntimeError, ValueError) as error:
            return str(error).partition("(): ")[2]

    declared = {"schema": "(Tensor(a!) y, Tensor x, SymInt k) -> ()", "outputs": {"y": "x"}}
    python = custom_op("python::f", lambda *_: None, mutates_args=["y"], shapes=shapes, **declared)
    assert outcome(operator_for(shapes=shapes, **declared)) == outcome(python) != ""


def test_an_output_with_the_dtype_of_an_argument():
    operator = operator_for(
        "(Tensor(a!) y, Tensor(b!) z, Tensor x, ScalarType? kind=None) -> ()",
        outputs={"y": "kind", "z": {"dtype": "bool"}},
        shapes={"x": "n", "y": "2*n", "z": "n"},
    )
    y, z = operator(ONES(2), torch.int8)
    assert (y.shape, y.dtype, z.dtype) == ((4,), torch.int8, torch.bool)
    assert operator(ONES(2).double())[0].dtype == torch.double


def test_each_type_of_argument():
    seen = []
    operator = operator_for(
        "(Tensor?[] xs, int[] sizes, ScalarType kind, Device place, Scalar n, str? text) -> ()",
        lambda *arguments: seen.extend(arguments),
    )
    operator([X, None], (1, 2), torch.bfloat16, "cpu", 1.5, None)
    (x, none), sizes, *others = seen
    assert torch.equal(torch.from_dlpack(x), X) and (none, [*sizes]) == (None, [1, 2])
    assert others == ["bfloat16", tvm_ffi.device("cpu"), 1.5, None]


@pytest.mark.parametrize(
    ("results", "returned", "words"),
    [
        ("()", 1, "returned 1 values, but the schema has 0"),
        ("Tensor", None, "returned None, but the schema has a Tensor"),
        ("(int, int)", [1], "returned 1 values, but the schema has 2"),
        ("(int, int)", None, "returned None, but the schema has several"),
        ("(Tensor, Tensor)", [X, X[1]], "shares memory"),
    ],
)
def test_results_that_do_not_fit(results, returned, words):
    with pytest.raises(RuntimeError, match=words):
        operator_for(f"(Tensor x) -> {results}", lambda _: returned)(ONES(1))


def test_a_result_may_be_an_argument_only_where_the_schema_says_so(ops):
    with pytest.raises(RuntimeError, match="shares memory with an argument"):
        ops.same(ONES(1))
    assert operator_for("(Tensor(a!) y) -> Tensor(a!)", lambda y: y)(y := ONES(1)) is y


def test_versions_are_bumped(ops):
    y, x, workspace = ONES(3), ONES(3), ONES(3)
    with pytest.raises(RuntimeError, match="but n is 3"):
        ops.add_(y, x[1:], workspace)
    ops.add_(y, x, workspace)
    assert (y.tolist(), y._version, x._version, workspace._version) == ([2] * 3, 1, 0, 1)
    with torch.inference_mode():
        ops.add_(y, x, ONES(3))
    assert y._version == 2


def test_an_input_stays_shared_and_a_mutated_argument_does_not(ops):
    sibling = ONES(3)
    y, x = torch._lazy_clone(sibling), torch._lazy_clone(sibling)
    ops.accumulate_(y, x)
    assert (y.tolist(), sibling.tolist(), torch._C._is_cow_tensor(x)) == ([2] * 3, [1] * 3, True)


def test_backward_raises_where_a_gradient_is_needed(ops):
    x, y, workspace = ONES(3, requires_grad=True), ONES(2, 3), ONES(3)
    ops.add_(y[0], x, workspace)
    values, columns = ops.first(x, 1)
    assert (workspace.requires_grad, columns.requires_grad, y.sum().item()) == (False, False, 9)
    for name, result in (("add_", y), ("first", values), ("ones", ops.ones(x))):
        with pytest.raises(RuntimeError, match=rf"cpp::{name} has no gradient in C\+\+"):
            result.sum().backward()
    with torch.no_grad():
        assert not ops.scale(x).requires_grad


def test_a_parameter_is_written_only_where_nothing_else_needs_a_gradient(ops):
    weight = ONES(3, requires_grad=True)
    ops.accumulate_(weight, ONES(3))
    with pytest.raises(RuntimeError, match="writes to y, a leaf that requires grad"):
        ops.accumulate_(weight, ONES(3, requires_grad=True))
    assert (weight.tolist(), weight.grad_fn) == ([2] * 3, None)


def test_a_non_differentiable_argument_may_have_no_history(ops):
    with pytest.raises(RuntimeError, match="workspace, which is non_differentiable but has a"):
        ops.add_(ONES(3), ONES(3), ONES(3, requires_grad=True) * 2)


def test_a_tangent_is_not_dropped(ops):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        ops.scale(forward_ad.make_dual(ONES(1), ONES(1)))


def test_one_name_from_both_languages(ops):
    with pytest.raises(ValueError, match=r"cpp::accumulate_: it is already defined, from C\+\+"):
        load_operators("cpp", kernels_path())
    custom_op("python::scale", lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor")
    with pytest.raises(CppError, match="python::scale: it is already defined, from Python"):
        load_in_cpp("python", kernels_path())
    assert not hasattr(torch.ops.python, "first") and torch.equal(ops.scale(X), 2 * X)


@pytest.mark.parametrize("case", DAMAGED)
def test_nothing_is_defined_from_a_bad_module(case):
    text, words = DAMAGED[case]
    with pytest.raises(CppError, match=words) as caught:
        load_in_cpp("damaged", module_declaring(text))
    assert "\n" not in str(caught.value)
    assert not hasattr(torch.ops.damaged, "e") and not hasattr(torch.ops.damaged, "f")


def test_bad_arguments(tmp_path):
    for namespace, path, words in (
        ("a", tmp_path / "missing.so", "there is no file .*missing.so"),
        ("a", multiply_add_path(), "declares no operator"),
        ("a b", kernels_path(), "cannot define a b"),
    ):
        with pytest.raises(CppError, match=words):
            load_in_cpp(namespace, path)


def test_a_call_passes_tensors_that_the_function_may_keep():
    seen, x = [], torch.arange(12.0).reshape(3, 1, 4)[1:, :, ::2]
    call_in_cpp(lambda *arguments: seen.extend(arguments), x)
    first, optional, none, (listed, _), *others = seen
    assert (none, others) == (None, ["float16", tvm_ffi.device("cpu"), 3, 0.5, "text"])
    expected, strides = x.tolist(), x.stride()
    x.set_()
    for each in (first, optional, listed):
        assert (torch.from_dlpack(each).tolist(), each.strides) == (expected, strides)


def test_a_call_inside_a_call_leaves_its_tensors_alone(ops):
    def outer(x):
        ops.scale(ONES((1,) * 12))
        return torch.from_dlpack(x).sum().item()

    operator = load_in_cpp("outer", module_declaring(listing(SUMMING), outer)).f
    assert [operator(X) for _ in range(3)] == [15] * 3


def test_nothing_is_held_after_a_call(ops):
    x = ONES(3)
    storage = torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
    ops.scale(x)
    with pytest.raises(RuntimeError, match="partly overlaps"):
        ops.accumulate_(x[1:], x[:-1])
    del x
    assert storage.expired()


def test_a_result_that_is_not_aligned_is_refused():
    memory = bytearray(64)
    aligned, shifted = (
        tvm_ffi.from_dlpack(torch.frombuffer(memory, dtype=torch.complex128, count=2, offset=at))
        for at in (0, 8)
    )
    assert call_in_cpp(lambda *_: aligned, X.to(torch.complex128)).tolist() == [0, 0]
    with pytest.raises(CppError, match="not aligned to the 16 bytes of complex128"):
        call_in_cpp(lambda *_: shifted, X)


def test_a_call_gives_torchs_allocator_and_takes_a_result():
    allocating = tvm_ffi.load_module(str(kernels_path())).ones
    with torch.profiler.profile() as seen:
        result = call_in_cpp(lambda x, *_: allocating(x), X)
    assert result.tolist() == [[1] * 3] * 2
    assert [each.name for each in seen.events()].count("aten::empty") == 3  # two are our own


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (negated, "resolve_neg()"),
        (lambda: ONES(2, dtype=torch.cfloat).conj(), "resolve_conj()"),
        (lambda: ONES(2, device="meta"), "meta"),
        (lambda: ONES(2).to_sparse(), "to_dense()"),
        (lambda: ONES(2).to_mkldnn(), "to_dense()"),
        (lambda: torch._efficientzerotensor(2), "ZeroTensor"),
        (lambda: torch.nested.nested_tensor([ONES(1), ONES(2)]), "nested"),
        (lambda: torch._to_functional_tensor(ONES(2)), "wrapper"),
        (lambda: ONES(2).byte().view(torch.bits8), "no code for the dtype"),
        (lambda: shrunk(0), "its storage has 0"),
        (lambda: shrunk(52), "its storage has 52"),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_tensor_that_dlpack_cannot_describe_is_refused(make, words):
    with pytest.raises(CppError, match=re.escape(words)):
        call_in_cpp(lambda *_: pytest.fail("the function ran"), make())
