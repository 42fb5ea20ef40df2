"""load_operators defines what a module declares, or nothing."""

import ctypes
import json
import os
import pickle
import shutil
import sys
import types

import pytest
import torch
import tvm_ffi

from support import multiply_add_path, run_python, typed_example, typed_kernels
from support.declared import DAMAGED, kernels, kernels_path, listing, module_declaring
from support.operators import is_direct, python_frames_of
from tools import cxx
from torch_dlpack_ext import custom_op, load_operators

X = torch.arange(6.0).reshape(2, 3)
# As release 0.4.0 wrote it. Modules with such text are in use, so it may never change.
VERSION_1 = (
    '{"version":1,"operators":['
    '{"name":"add_","schema":"(Tensor(a!) y, Tensor x, Tensor(b!) workspace) -> ()",'
    '"shapes":{"y":"n","x":"n"},"non_differentiable":["workspace"]},'
    '{"name":"first",'
    '"schema":"(Tensor x, Tensor(a!) columns, SymInt k, Tensor(b!) values) -> ()",'
    '"outputs":{"values":"x","columns":{"dtype":"int64"}},'
    '"shapes":{"x":"*rows k+rest","values":"*rows k","columns":"*rows k"}},'
    '{"name":"head",'
    '"schema":"(Tensor x, SymInt count, float n=0.0) -> (Tensor, Tensor)","typed":['
    '{"name":"x","role":"in","shape":"n k+r","strides":"contiguous","dtypes":["float32"]},'
    '{"name":"count","role":"size","shape":"k"},'
    '{"name":"values","role":"out","shape":"n k","strides":"contiguous","dtypes":["float32"]},'
    '{"name":"total","role":"out","shape":"","strides":"contiguous","dtypes":["int64"]}]}]}'
)


@pytest.fixture
def ops():
    return load_operators("loaded", kernels_path())


def test_the_kit_writes_version_1():
    text = kernels().dlx_declarations()
    for each in json.loads(VERSION_1)["operators"]:
        assert json.dumps(each, separators=(",", ":")) in text
    assert text.startswith('{"version":1,"operators":[{"name":"accumulate_",')


def test_version_1_loads():
    path = module_declaring(
        VERSION_1.replace("add_", "e").replace("first", "f").replace("head", "g")
    )
    ops = load_operators("pinned", path)
    assert [str(each._opoverload._schema) for each in vars(ops).values()] == [
        "pinned::e(Tensor(a!) y, Tensor x, Tensor(b!) workspace) -> ()",
        "pinned::f(Tensor x, SymInt k) -> (Tensor, Tensor)",
        "pinned::g(Tensor x, SymInt count, float n=0.) -> (Tensor, Tensor)",
    ]
    made = [(each.shape, each.dtype) for each in (*ops.f(X, 1), *ops.g(X, 2))]
    kinds = [torch.float, torch.long] * 2
    assert made == [*zip([(2, 1), (2, 1), (2, 2), ()], kinds, strict=True)]


def test_a_declared_function_is_an_operator(ops):
    assert torch.equal(ops.scale(X), 2 * X) and torch.equal(torch.ops.loaded.scale(X, 3), 3 * X)
    values, columns = ops.first(X, k=2)
    assert (values.tolist(), columns.tolist()) == ([[0, 1], [3, 4]], [[0, 1]] * 2)
    with pytest.raises(ValueError, match=r"which k\+rest cannot be"):
        ops.first(X, 4)
    assert python_frames_of(lambda: ops.first(X, 2)) == []
    assert ops.ones(X).tolist() == [[1] * 3] * 2


def test_a_gradient_is_added_as_to_any_operator(ops):
    x = X.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="register_autograd"):
        ops.scale(x).sum().backward()
    ops.scale.register_autograd(lambda _, gradient: (2 * gradient, None))
    ops.scale(x).sum().backward()
    assert x.grad.tolist() == [[2] * 3] * 2


def test_a_non_differentiable_argument_gets_no_history(ops):
    y, workspace = torch.zeros(3), torch.zeros(3)
    ops.add_(y, torch.ones(3, requires_grad=True), workspace)
    assert (y.requires_grad, workspace.requires_grad) == (True, False) and workspace._version > 0


def test_only_an_int_that_is_a_size_becomes_symbolic():
    declared = {
        each["name"]: each for each in json.loads(kernels().dlx_declarations())["operators"]
    }
    assert declared["same"]["schema"] == r'(Tensor x, str note="an int k\"", SymInt k=1) -> Tensor'
    assert declared["stream"]["schema"] == "(Tensor x) -> int"


@pytest.mark.parametrize("name", ["first", "head"])
def test_one_graph_serves_all_sizes(ops, name):
    operator = getattr(ops, name)
    compiled = torch.compile(
        lambda x, k: operator(x, k)[0], fullgraph=True, dynamic=True, backend="aot_eager"
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x, k in ((torch.randn(3, 12), 2), (torch.randn(5, 30), 4)):
            assert torch.equal(compiled(x, k), x[:, :k])


TYPED = {
    "affine": (
        (X.half(), X[0].half()),
        "(Tensor x, Tensor? bias=None, *, float scale=1.) -> Tensor",
    ),
    "head": ((X, 2), "(Tensor x, SymInt count, float n=0.) -> (Tensor, Tensor)"),
    "widen": ((X.bfloat16(),), "(Tensor x) -> Tensor"),
    "to_half": ((X,), "(Tensor x) -> Tensor"),
    "accumulate_": ((X[0].clone(), X[1]), "(Tensor(a0!) y, Tensor x) -> ()"),
}


@pytest.mark.parametrize("name", TYPED)
def test_a_typed_kernel_has_its_schema_and_fake(ops, name):
    (arguments, schema), operator = TYPED[name], getattr(ops, name)
    assert str(operator._opoverload._schema) == f"loaded::{name}{schema}"
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
    assert is_direct(operator, *arguments)
    assert python_frames_of(lambda: operator(*arguments)) == []


def test_the_values_of_typed_kernels(ops):
    assert torch.equal(ops.affine(X[:, :2], X[1, :2], scale=2), 2 * X[:, :2] + X[1, :2])
    values, total = ops.head(X, 2, n=1)
    assert (values.tolist(), total.item()) == ([[1, 2], [4, 5]], 4)
    assert values.resize_(100).numel() == 100
    assert [ops.widen(x).dtype for x in (X.half(), X)] == [torch.float, torch.double]
    assert ops.echo(X[0, 0], 3, True, "a") == (3, True, "a", [1, 2], None)


def test_the_outputs_may_be_given(ops):
    out = torch.empty(2, 3)
    assert ops.scale(X, out=out) is out and torch.equal(out, 2 * X)
    assert ops.affine(X, scale=3, y=out) is out and torch.equal(out, 3 * X)
    with pytest.raises(ValueError, match="shares memory"):
        ops.affine(out, y=out)


def test_an_output_with_the_dtype_of_an_argument():
    schema = "(Tensor(a!) y, Tensor x, ScalarType kind) -> ()"
    declared = {"schema": schema, "outputs": {"y": "kind"}, "shapes": {"x": "n", "y": "2*n"}}
    y = load_operators("cast", module_declaring(listing({"name": "f", **declared}))).f(
        X[0], torch.int8
    )
    assert (y.shape, y.dtype) == ((6,), torch.int8)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_fake_of_a_typed_kernel_refuses_what_it_does(ops, device):
    x = X.to(device)
    with pytest.raises(TypeError, match="x has dtype"):
        ops.affine(x.double())
    with pytest.raises(ValueError, match="its last axis must be contiguous"):
        ops.affine(x.t())
    with pytest.raises(ValueError, match="bias has 2 elements on axis 0, but d is 3"):
        ops.affine(x, x[0, :2])


def test_each_form_of_a_module(monkeypatch):
    path = kernels_path()
    monkeypatch.chdir(path.parent)
    for given in (path, str(path), os.fsencode(path), path.name):
        assert torch.equal(load_operators("forms", given).scale(X), 2 * X)
    for given in [kernels()] * 2:
        assert torch.equal(load_operators("as_object", given).scale(X), 2 * X)


def test_another_module_takes_over_a_name_only_if_asked(tmp_path):
    ops, other = load_operators("jit", kernels_path()), tmp_path / "other.so"
    shutil.copy(kernels_path(), other)
    before = ops.scale._opoverload
    for given in (other, kernels()):
        with pytest.raises(ValueError, match=r"jit::\w+ has been loaded from .* replace=True"):
            load_operators("jit", given)
    assert ops.scale._opoverload is before
    assert load_operators("jit", other, replace=True).scale._opoverload is not before
    load_operators("jit", other)


@pytest.mark.parametrize("options", [{}, {"replace": True}])
def test_a_file_that_was_rebuilt_is_refused(tmp_path, options):
    path, link = tmp_path / "kernels.so", tmp_path / "link.so"
    shutil.copy(kernels_path(), path), link.symlink_to(path)
    load_operators("jit", path)
    path.touch()
    load_operators("jit", link, **options)
    path.unlink(), shutil.copy(multiply_add_path(), path)
    for given in (path, link):
        with pytest.raises(ValueError, match="has changed since this process loaded it"):
            load_operators("another", given, **options)


@pytest.mark.linux
def test_so_is_one_that_only_tvm_ffi_had_loaded(tmp_path):
    tvm_ffi.load_module(str(shutil.copy(kernels_path(), path := tmp_path / "kernels.so")))
    path.unlink(), shutil.copy(multiply_add_path(), path)
    with pytest.raises(ValueError, match="has changed since this process loaded it"):
        load_operators("jit", path)


@pytest.mark.parametrize("name", ["name", "class", "None", "__dict__"])
def test_a_name_that_torch_cannot_hold_defines_nothing(name):
    module = types.ModuleType("kernels")
    module.good, module.bad = typed_example().rmsnorm, typed_kernels().head
    declared = sys._dlx_declarations
    declared[module.bad] = declared[module.bad].replace('"name":"head"', f'"name":"{name}"', 1)
    with pytest.raises(ValueError, match=f"reserves the name '{name}'"):
        load_operators("reserved", module)
    assert not hasattr(torch.ops.reserved, "rmsnorm")


@pytest.mark.parametrize("schema", ["(Tensor x, int x) -> ()", "(" * 100_000])
def test_custom_op_has_the_same_limits(schema):
    with pytest.raises(ValueError, match=r"the schema (has 2 parameters|is nested more)"):
        custom_op("test::limits", print, schema=schema)


def test_a_pickle_names_the_module_that_loaded_the_operator(ops):
    assert pickle.loads(pickled := pickle.dumps(ops.scale)) is ops.scale
    assert __name__.encode() in pickled


def test_a_nanobind_module():
    ops = load_operators("bound", typed_example())
    assert [*vars(ops)] == ["rmsnorm"]
    assert ops.rmsnorm(torch.full((2,), 3.0), torch.ones(2), 0).tolist() == [1, 1]
    with pytest.raises(ValueError, match="cannot be an operator as it is"):
        load_operators("refused", typed_kernels())
    assert not hasattr(torch.ops.refused, "add_")


@pytest.mark.once
@pytest.mark.linux
def test_each_module_of_a_process_lists_its_own():
    """With nothing hidden or inlined, and with the first module's symbols open to the second."""
    ctypes.CDLL(str(kernels_path()), os.RTLD_GLOBAL)
    flags = [f"-I{cxx.KIT}", *cxx.tvm_ffi_flags(), "-O0"]
    other = load_operators("other", cxx.shared(cxx.ROOT / "examples/library/norm.cpp", flags))
    assert [*vars(other)] == ["rmsnorm"]
    assert len(vars(load_operators("both_files", kernels_path()))) == 15


@pytest.mark.parametrize("case", DAMAGED)
def test_nothing_is_defined_from_a_bad_module(case):
    text, words = DAMAGED[case]
    with pytest.raises(ValueError, match=words) as caught:
        load_operators("damaged", module_declaring(text))
    assert "\n" not in str(caught.value) and "trial" not in str(caught.value)
    assert not hasattr(torch.ops.damaged, "e") and not hasattr(torch.ops.damaged, "f")


@pytest.mark.parametrize(
    "changes",
    [{"role": "other"}, {"name": "y"}, {"dtypes": []}, {"shape": "n+"}, {"strides": 1}],
    ids=str,
)
def test_a_damaged_typed_parameter(changes):
    x = {"name": "x", "role": "in", "shape": "n", "strides": "any", "dtypes": ["float32"]}
    declared = {"name": "f", "schema": "(Tensor x) -> ()", "typed": [x | changes]}
    with pytest.raises(ValueError, match=r"rebuild|ends too early"):
        load_operators("damaged", module_declaring(listing(declared)))
    assert not hasattr(torch.ops.damaged, "f")


def test_a_failed_load_leaves_the_earlier_operators():
    old = custom_op("kept::e", lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor")
    with pytest.raises(ValueError, match="cannot define kept::f"):
        load_operators("kept", module_declaring(DAMAGED["schema"][0]))
    assert torch.equal(old(X), X + 1)


def test_a_name_that_a_library_has_defined():
    library = torch.library.Library("taken", "FRAGMENT")
    library.define("scale(Tensor x) -> Tensor")
    with pytest.raises(ValueError, match="cannot define taken::scale: it is already defined"):
        load_operators("taken", kernels_path())
    assert not hasattr(torch.ops.taken, "first")


def test_bad_arguments(tmp_path):
    (text := tmp_path / "text.so").write_text("no library")
    for namespace, module, kind, words in (
        ("a::b", kernels_path(), ValueError, "the namespace is 'a::b'"),
        (kernels_path(), "a", TypeError, "the namespace is "),
        ("a", tmp_path / "missing.so", FileNotFoundError, "there is no file .*missing.so"),
        ("a", text, OSError, "text.so cannot be loaded"),
        ("a", tvm_ffi.get_global_func("testing.nop"), TypeError, "got a Function"),
        ("a", multiply_add_path(), ValueError, "declares no operator"),
        ("a", types.ModuleType("empty"), ValueError, "declares no operator"),
    ):
        with pytest.raises(kind, match=words):
            load_operators(namespace, module)


@pytest.mark.once
def test_without_the_library():
    code = f"""
        import torch, torch_dlpack_ext
        ops = torch_dlpack_ext.load_operators("my", {str(kernels_path())!r})
        print(ops.scale(torch.ones(1)).item(), ops.head(torch.ones(1, 2), 1, 2)[0].item())
    """
    assert run_python(code, TORCH_DLPACK_EXT_DISABLE=1).stdout == "2.0 3.0\n"
