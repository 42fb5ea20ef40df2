"""accelerate(): what it takes, what it follows, and putting all back."""

import gc
import weakref

import pytest
import torch
from torch import Tensor

from support import needs_torch, run_python
from support.operators import is_direct, python_frames_of
from torch_dlpack_ext import accelerate, custom_op, explain, status
from torch_dlpack_ext._operator.routes import attach

X = torch.ones(2)


def double(x: Tensor) -> Tensor:
    return x * 2


@pytest.fixture
def library():
    with torch.library._scoped_library("theirs", "FRAGMENT") as library:
        yield library


def by_custom_op(library):
    library.kept = torch.library.custom_op("theirs::op", double, mutates_args=())


def by_impl(library):
    library.define("op(Tensor x) -> Tensor")
    library.impl("op", double, "CPU")


def by_register_kernel(library):
    library.define("op(Tensor x) -> Tensor")
    torch.library.register_kernel("theirs::op", "cpu", double, lib=library)


ways = pytest.mark.parametrize("define", [by_custom_op, by_impl, by_register_kernel])


@ways
@pytest.mark.parametrize("is_earlier", [True, False])
def test_it_takes_an_operator_and_gives_it_back(library, define, is_earlier):
    def state():
        classes = [dict(vars(type(each))) for each in calls]
        return classes, [{**vars(each), "_handle": None} for each in calls]

    if is_earlier:
        define(library)
    handle = accelerate("theirs")
    if not is_earlier:
        define(library)
    calls = [torch.ops.theirs.op, torch.ops.theirs.op.default]
    for _ in range(2):
        for call in calls:
            assert call(X).tolist() == [2, 2]
            assert python_frames_of(lambda call=call: call(x=X)) == ["double"] and is_direct(
                call, X
            )
        assert (handle.taken, handle.skipped) == (["theirs::op"], {})
        handle.undo()
        handle.undo()
        assert not is_direct(calls[0], X) and calls[0](X).tolist() == [2, 2]
        assert "_direct_route" not in repr(state())
        handle = accelerate("theirs")


def test_nothing_is_accelerated_unasked(library):
    by_impl(library)
    with accelerate("others"):
        torch.ops.theirs.op(X)
        assert not is_direct(torch.ops.theirs.op, X)
        with accelerate("theirs"):
            assert is_direct(torch.ops.theirs.op, X)


def test_two_handles_for_one_namespace(library):
    by_impl(library)
    first, second = accelerate("theirs"), accelerate("theirs", "others")
    torch.ops.theirs.op(X)
    first.undo()
    assert is_direct(torch.ops.theirs.op, X) and "undo()" in first.skipped["theirs"]
    second.undo()
    assert not is_direct(torch.ops.theirs.op, X)


def test_an_impl_keeps_its_owners_rules(library):
    def kernel(x, by=5):
        return x if by == 5 else x * by

    library.define("op(Tensor(a!) x, int by=2) -> Tensor")
    library.impl("op", kernel, "CPU")
    x, weight = X.clone(), X.clone().requires_grad_()
    with accelerate("theirs"):
        assert torch.ops.theirs.op(x) is x and torch.ops.theirs.op(x, 2) is x
        assert x._version == 0 and is_direct(torch.ops.theirs.op, x)
        with pytest.warns(UserWarning, match="autograd kernel was not registered"):
            torch.ops.theirs.op(weight, 3).sum().backward()
    assert weight.grad.tolist() == [3, 3]


def test_a_packet_chooses_among_overloads_as_torch_does(library):
    def define(overload, parameters):
        library.define(f"op{overload}({parameters}) -> str")
        library.impl(f"op{overload}", lambda *_, **k: overload, "CPU")

    def chosen():
        return [op(X, 1), op(X, 1.5), op(X, 1, out=X), op(X, X, X)]

    define("", "Tensor x, int n")
    with accelerate("theirs"):
        (op := torch.ops.theirs.op)(X, 1)
        define(".real", "Tensor x, float n")
        define(".out", "Tensor x, int n, *, Tensor(a!) out")
        define(".three", "Tensor x, Tensor y, Tensor z")
        ours = chosen()
        assert python_frames_of(lambda: op(X, 1, out=X)) == ["<lambda>"]
    assert ours == chosen() == ["", ".real", ".out", ".three"]


@pytest.mark.filterwarnings("ignore")
@ways
def test_it_follows_an_override_and_its_removal(library, define):
    define(library)
    with accelerate("theirs"):
        (op := torch.ops.theirs.op)(X)
        with torch.library._scoped_library("theirs", "FRAGMENT") as other:
            other.m.impl("op", "CPU", lambda x: x * 7, False)
            # Torch 2.4's autograd may change the results of a kernel that we do not know.
            assert op(X)[0] == 7 and (is_direct(op, X) or torch.__version__ < "2.5")
        assert op(X)[0] == 2 and is_direct(op, X)


@needs_torch("2.5")
def test_it_follows_a_custom_ops_own_methods():
    op = torch.library.custom_op("theirs::op", double, mutates_args=())
    with accelerate("theirs"):
        for factor in (3, 4):
            op.register_kernel("cpu", lambda x, factor=factor: x * factor)
            assert op(X)[0] == factor and is_direct(op, X)
        with op.set_kernel_enabled("cpu", False):
            assert op(X)[0] == 2
        assert op(X)[0] == 4


def test_a_deleted_library_is_freed_and_its_successor_taken():
    def define(factor):
        library = torch.library.Library("theirs", "FRAGMENT")
        library.define("op(Tensor x) -> Tensor")
        library.impl("op", kernel := lambda x: x * factor, "CPU")
        assert torch.ops.theirs.op(X)[0] == factor and is_direct(torch.ops.theirs.op, X)
        library._destroy()
        return weakref.ref(kernel)

    with accelerate("theirs"):
        first = define(3)
        define(4)
        gc.collect()
        assert first() is None


def test_the_handle_says_what_it_took_and_skipped(library):
    by_impl(library)
    library.define("compiled(Tensor x) -> Tensor")
    library.m.impl_t_t("compiled", "CPU")
    library.define("factory(int n) -> Tensor")
    library.impl("factory", torch.ones, "CompositeExplicitAutograd")
    custom_op("theirs::own", double, mutates_args=())
    handle = accelerate("theirs", "thiers")
    assert str(handle).splitlines() == [
        "accelerate('theirs', 'thiers')",
        "  took theirs::compiled",
        "  took theirs::op",
        "  skipped theirs::factory: it has no tensor argument",
        "  skipped theirs::own: torch_dlpack_ext.custom_op has given it the direct route already",
        "  skipped thiers: it has no operator so far; import its library, or fix the name",
    ]
    assert torch.ops.theirs.compiled(X) is X
    assert explain(torch.ops.theirs.compiled, X).route == "boxed"
    handle.undo()
    assert is_direct(torch.ops.theirs.own, X)


def test_a_default_that_only_torch_can_read():
    with torch.library._scoped_library("theirs", "FRAGMENT") as library:
        library.define("odd(Tensor x, Layout layout=99) -> Tensor")
        library.impl("odd", lambda x, layout=None: -x, "CPU")
        handle = accelerate("theirs")
        assert torch.equal(torch.ops.theirs.odd(X, torch.strided), -X)
        assert "cannot be read" in handle.skipped["theirs::odd"]


def test_a_kernel_without_a_definition_is_listed():
    with torch.library._scoped_library("theirs", "FRAGMENT") as library:
        library.impl("never_defined", torch.neg, "CPU")
        assert "nobody has defined it" in accelerate("theirs").skipped["theirs::never_defined"]


@pytest.mark.parametrize(
    "given", [("a", "b"), (["a", "b"],), ("a, b,",), (torch.ops.a, "torch.ops.b", "a")]
)
def test_usual_ways_to_name_namespaces(given):
    assert accelerate(*given).namespaces == ("a", "b")


@pytest.mark.parametrize(
    ("given", "kind"), [((), ValueError), (("a::b",), ValueError), ((None,), TypeError)]
)
def test_bad_namespaces(given, kind):
    with pytest.raises(kind, match="namespace"):
        accelerate(*given)


@pytest.mark.parametrize(
    ("value", "printed"),
    [(None, "False"), ("others, theirs", "True"), ("theirs::op", "True"), (" ", "False")],
)
def test_the_variable(value, printed):
    needs_import = torch.__version__ < "2.5" and printed == "True"  # it has no hook
    code = f"""
        import sys, torch
        {"import torch_dlpack_ext" * needs_import}
        print("torch_dlpack_ext" in sys.modules)
        library = torch.library.Library("theirs", "FRAGMENT")
        library.define("op(Tensor x) -> ()")
        library.impl("op", lambda x: None, "CPU")
        torch.ops.theirs.op(x := torch.ones(1))
        import torch_dlpack_ext
        print(torch_dlpack_ext.explain(torch.ops.theirs.op, x).route)
    """
    result = run_python(code, TORCH_DLPACK_EXT_ACCELERATE=value)
    route = "direct" if value == "others, theirs" else "registered"
    assert result.stdout.split() == [printed, route]
    assert ("accelerates nothing" in result.stderr) == (value == "theirs::op")


def test_a_second_block_reuses_the_routes_of_the_first(monkeypatch):
    x = torch.ones(1)
    with accelerate("aten"):
        torch.ops.aten.add(x, x)
    monkeypatch.setattr(attach, "Attachment", lambda *_, **__: pytest.fail("made again"))
    assert explain(torch.ops.aten.add, x, x).route == "registered"
    with accelerate("aten"):
        assert torch.ops.aten.add(x, x).item() == 2
        assert explain(torch.ops.aten.add, x, x).route == "boxed"


def test_a_handle_prints_counts_and_a_few_names():
    with accelerate("aten") as handle:
        assert len(str(handle).splitlines()) <= 13 and f"took {len(handle.taken):,} in all" in str(
            handle
        )


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU build")
def test_triton_on_a_cpu_build_does_nothing_and_says_so():
    with accelerate("triton") as handle:
        assert handle.skipped["Triton's launches"] == status().triton
        assert status().triton in ("Triton is not installed", "this build of torch has no CUDA")
        torch.library.define("triton::later", "(Tensor x) -> Tensor")
        torch.library.impl("triton::later", "cpu", lambda x: x * 3)
        assert "triton::later" in handle.taken
