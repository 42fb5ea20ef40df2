"""The native methods against the running torch's own."""

import ctypes
import inspect
import pickle
import textwrap
import warnings
import weakref

import numpy as np
import pytest
import torch
import tvm_ffi
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_dlpack_ext
from _torch_dlpack_ext import library
from support import (
    ALL_DTYPES,
    ATEN_DTYPES,
    bytes_of,
    needs_torch,
    numbered,
    stock_method,
)
from support.special import (
    CONTEXTS,
    SHRUNK_ERROR,
    Subclass,
    Unwrapping,
    conjugated,
    negated,
    shrunk,
    wrapper,
)
from support.strategies import SEEDED, views
from torch_dlpack_ext.conformance._raw import COPIED, READ_ONLY, Table, open_capsule

NAMES = ("__dlpack__", "__dlpack_device__")
STOCK = {name: stock_method(name) for name in NAMES}
DRESSES = [
    *[lambda t: t] * 4,
    lambda t: t.as_subclass(Subclass),
    lambda t: torch.nn.Parameter(t, requires_grad=False),
    lambda t: torch.ones(2, requires_grad=True),
    lambda t: conjugated(),
    lambda t: torch.eye(2).to_sparse(),
    lambda t: t.to("meta"),
    lambda t: torch.zeros(2, dtype=torch.uint8).view(torch.bits8),
]
GOOD_OPTIONS = {
    "stream": [None, -1],
    "max_version": [None, (0, 8), (1, 0), (2, 0), [1, 0]],
    "dl_device": [None, (1, 0)],
    "copy": [None, False, True],
    "read_only": [False, True],
}
BAD_OPTIONS = {
    "stream": [0, 1, True, "0"],
    "max_version": [1, (), ("1", 0), (2**70, 0)],
    "dl_device": [(2, 0), (99, 0), "cpu"],
    "copy": [1, "never"],
    "read_only": [None],
    "colour": [None],
}


@pytest.fixture(autouse=True)
def _native_methods():
    assert torch_dlpack_ext.status().protocol


def observe(method, tensor, *arguments, **options):
    """All that a consumer can tell from the call, but for what our export rules correct."""
    try:
        capsule = method(tensor, *arguments, **options)
    except Exception as error:
        return type(error), str(error).partition("\n")[0]
    found, flags = open_capsule(capsule)
    axes = zip(found.shape, found.strides, strict=True)
    layout = None
    if 0 not in found.shape:
        layout = [stride for size, stride in axes if size > 1], found.start == tensor.data_ptr()
    return (
        repr(capsule).split()[2],
        found.shape,
        found.dtype,
        found.device,
        flags & ~COPIED,
        layout,
        found.read(),
    )


@st.composite
def requests(draw):
    known = inspect.signature(STOCK["__dlpack__"]).parameters
    choices = {name: st.sampled_from(GOOD_OPTIONS[name]) for name in GOOD_OPTIONS if name in known}
    options = draw(st.fixed_dictionaries({}, optional=choices))
    if draw(st.integers(0, 4)) == 4:
        name = draw(st.sampled_from(list(BAD_OPTIONS)))
        options[name] = draw(st.sampled_from(BAD_OPTIONS[name]))
    return draw(st.sampled_from([*[()] * 8, (None,), (None, None)])), options


@settings(SEEDED, max_examples=1000)
@given(views(ATEN_DTYPES), st.sampled_from(DRESSES), requests())
def test_dlpack_behaves_as_stock(view, dress, request):
    tensor, (arguments, options) = dress(view), request
    stock = observe(STOCK["__dlpack__"], tensor, *arguments, **options)
    native = observe(torch.Tensor.__dlpack__, tensor, *arguments, **options)
    if tensor.dtype is torch.bits8 and options.get("dl_device") in BAD_OPTIONS["dl_device"]:
        # With two faults in one call, the two may name different ones. Torch names the device only
        # by trying the move, which would read a tensor that we have refused.
        assert issubclass(native[0], Exception) and issubclass(stock[0], Exception)
    elif stock[0] is ValueError and "copy=False" in stock[1] and not tensor.is_meta:
        assert issubclass(native[0], BufferError) and issubclass(native[0], ValueError)
    else:
        assert native == stock


@SEEDED
@given(views(ATEN_DTYPES), st.sampled_from(DRESSES), st.sampled_from([(), (), (1,)]))
def test_dlpack_device_behaves_as_stock(view, dress, arguments):
    def answer(method):
        try:
            return repr(method(dress(view), *arguments))
        except Exception as error:
            return repr(error)

    assert answer(torch.Tensor.__dlpack_device__) == answer(STOCK["__dlpack_device__"])


@pytest.mark.parametrize("consume", [np.from_dlpack, tvm_ffi.from_dlpack, torch.from_dlpack])
@pytest.mark.parametrize(
    "make",
    [
        negated,
        lambda: shrunk(0),
        lambda: shrunk(56),
        lambda: wrapper(2),
        lambda: torch._efficientzerotensor(2),
    ],
)
def test_wrong_values_are_refused_for_every_consumer(consume, make):
    with pytest.raises((BufferError, RuntimeError, NotImplementedError)):
        consume(make())


@needs_torch("2.9")
def test_a_copy_resolves_the_sign_but_reads_no_missing_memory():
    assert torch.from_dlpack(negated().__dlpack__(copy=True)).tolist() == [-2]
    with pytest.raises(BufferError, match="0 bytes"):
        shrunk(0).__dlpack__(copy=True)


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_strides_lifetime_and_dtypes_are_the_contracts(dtype):
    source = numbered(dtype, 4, 6)[:1, :3]
    values, capsule = bytes_of(source), source.__dlpack__()
    source.set_()
    found = open_capsule(capsule)[0]
    assert (found.dtype, found.strides, found.read()) == (ALL_DTYPES[dtype], (6, 1), values)


@pytest.mark.parametrize("name", NAMES)
def test_overrides_see_one_call_of_the_method(name):
    seen = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    class Logging(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    plain = torch.ones(2)
    getattr(plain.as_subclass(Logged), name)()
    with Logging():
        getattr(plain, name)()
    assert seen == [STOCK[name]] * 2 == [getattr(torch.Tensor, name)] * 2
    assert [func.__name__ for func in seen] == [name] * 2


@needs_torch("2.9")
def test_a_forbidden_move_is_a_buffer_error():
    with pytest.raises(BufferError, match="copy=None"):
        torch.ones(1).__dlpack__(dl_device=(2, 0), copy=False)


@needs_torch("2.9")
def test_a_copy_of_a_tensor_without_memory():
    for tensor in (torch._efficientzerotensor(2), Unwrapping(torch.zeros(2))):
        assert torch.from_dlpack(tensor.__dlpack__(copy=True)).tolist() == [0, 0]


def test_a_fake_tensor_gets_torchs_warning():
    fake = torch._subclasses.FakeTensorMode().from_tensor(torch.ones(3))
    torch.set_warn_always(True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert open_capsule(capsule := fake.__dlpack__())[0].data is None
    assert any("FakeTensor" in str(warning.message) for warning in caught), capsule


def test_one_element_has_the_stride_that_stock_torch_gives_it():
    tensor = torch.arange(4.0)[::4]
    capsules = [method(tensor) for method in (torch.Tensor.__dlpack__, STOCK["__dlpack__"])]
    expected = (1,) if torch.__version__ < "2.10" else (4,)
    assert [open_capsule(capsule)[0].strides for capsule in capsules] == [expected] * 2


@pytest.mark.parametrize("module", [torch, torch.utils.dlpack])
def test_to_dlpack_is_covered_and_restored(module):
    for tensor, kind in (
        (negated(), BufferError),
        (conjugated(), BufferError),
        (shrunk(0), SHRUNK_ERROR),
    ):
        with pytest.raises(kind):
            module.to_dlpack(tensor)
    parameter = torch.nn.Parameter(torch.ones(2))
    assert torch.from_dlpack(module.to_dlpack(parameter)).data_ptr() == parameter.data_ptr()
    with pytest.raises((TypeError, RuntimeError)):
        module.to_dlpack([1])
    assert pickle.loads(pickle.dumps(module.to_dlpack)) is module.to_dlpack
    torch_dlpack_ext.uninstall()
    assert module.to_dlpack is torch._C._to_dlpack


@needs_torch("2.9")
def test_a_list_for_max_version_changes_nothing_else():
    for device in ((2, 0), [2, 0]):
        with pytest.raises(BufferError):
            torch.ones(1).__dlpack__(max_version=[1, 0], dl_device=device, copy=False)
    assert torch.from_dlpack(negated().__dlpack__(max_version=[1, 0], copy=True)).tolist() == [-2]


UNUSUAL = {
    "list": lambda t: t.__dlpack__(max_version=[1, 0]),
    "three numbers": lambda t: t.__dlpack__(max_version=(1, 0, 0)),
    "NumPy's integers": lambda t: t.__dlpack__(max_version=(np.int64(0), np.int64(8))),
    "list for the device": lambda t: t.__dlpack__(dl_device=[1, 0]),
    "to_dlpack with an option": lambda t: torch.to_dlpack(t, copy=False),
    "to_dlpack by keyword": lambda t: torch.to_dlpack(data=t),
    "to_dlpack with both": lambda t: torch.to_dlpack(copy=None, data=t, dl_device=None),
}


@needs_torch("2.9")
@pytest.mark.parametrize("form", UNUSUAL)
@pytest.mark.parametrize("dress", [lambda t: t, torch._lazy_clone], ids=["plain", "lazy clone"])
def test_an_unusual_request_gets_our_capsule_and_our_refusals(form, dress):
    source = dress(_shared := torch.ones(4))
    capsule = UNUSUAL[form](source)
    assert ("versioned" in repr(capsule)) == (form in ("list", "three numbers"))
    address = source.data_ptr()
    source.set_(torch.zeros(8))
    result = torch.from_dlpack(capsule)
    assert (result.data_ptr(), result.tolist()) == (address, [1] * 4)
    with pytest.raises(BufferError, match="resolve_neg"):
        UNUSUAL[form](negated())


@needs_torch("2.9")
@pytest.mark.parametrize("copy", [True, False, None])
def test_a_copy_has_the_standards_flag(copy):
    capsule = torch.ones(2).__dlpack__(max_version=(1, 0), copy=copy)
    assert open_capsule(capsule)[1] == (COPIED if copy else 0)


def test_a_method_that_torch_has_changed_is_called_behind_our_refusals():
    torch_dlpack_ext.uninstall()
    source = textwrap.dedent(inspect.getsource(STOCK["__dlpack__"]))
    rule = "    if self.numel() == 7: raise BufferError('a new rule')\n    if self.requires_grad:"
    exec(source.replace("    if self.requires_grad:", rule), vars(torch._tensor), found := {})
    assert torch_dlpack_ext.status().caution is None
    torch.Tensor.__dlpack__ = found["__dlpack__"]
    state = torch_dlpack_ext.install()
    assert state.protocol and "__dlpack__ is not one that we know" in state.caution
    with pytest.raises(BufferError, match="a new rule"):
        np.from_dlpack(torch.ones(7))
    with pytest.raises(BufferError, match="resolve_neg"):
        np.from_dlpack(negated())
    array = np.from_dlpack(tensor := torch.ones(2))
    tensor.resize_(1 << 24).zero_()
    assert array.tolist() == [1, 1]


def test_this_torchs_method_is_known():
    assert "__dlpack__" not in (torch_dlpack_ext.status().caution or "")


def test_a_subclass_is_corrected_too():
    with pytest.raises(BufferError, match="resolve_neg"):
        negated().as_subclass(Subclass).__dlpack__()


@pytest.mark.parametrize("context", ["meta default", "inference", "autocast", "vmap", "grad"])
def test_inside_modes_and_transforms(context):
    tensor = torch.arange(3.0)
    assert CONTEXTS[context](lambda: np.from_dlpack(tensor)).tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", NAMES)
def test_introspection_and_torch_overrides(name):
    method, stock = getattr(torch.Tensor, name), STOCK[name]
    assert method is not stock
    assert (method.__name__, method.__doc__) == (name, stock.__doc__)
    assert inspect.signature(method) == inspect.signature(stock)
    assert inspect.getfullargspec(method) == inspect.getfullargspec(stock)
    assert inspect.getsource(method) == inspect.getsource(stock)
    assert (method.__kwdefaults__, weakref.ref(method)()) == (stock.__kwdefaults__, method)
    assert pickle.loads(pickle.dumps(method)) is method
    assert method in torch.overrides.get_testing_overrides()
    assert torch.overrides.is_tensor_method_or_property(method)
    assert torch.overrides.resolve_name(method) == f"torch.Tensor.{name}"


@needs_torch("2.14")
def test_read_only_wrapper():
    from torch.utils.dlpack import ReadOnlyTensorWrapper

    clone = torch._lazy_clone(torch.arange(3.0))
    wrapped = ReadOnlyTensorWrapper(clone)
    capsule = wrapped.__dlpack__()
    assert open_capsule(capsule)[1] == READ_ONLY
    assert not np.from_dlpack(wrapped).flags.writeable
    imported = torch_dlpack_ext.from_dlpack(wrapped)
    assert torch._C._is_cow_tensor(clone)
    del capsule
    clone.add_(1)
    assert imported.tolist() == [0, 1, 2]


COMPILED = {
    "from_dlpack": (lambda x: torch.from_dlpack(x + 1) * 2, [2, 4, 6]),
    "__dlpack__": (lambda x: torch.from_dlpack((x + 1).__dlpack__()) * 2, [2, 4, 6]),
    "__dlpack_device__": (lambda x: x + x.__dlpack_device__()[0], [1, 2, 3]),
}


def assert_compiles_as_on_stock(name):
    function, expected = COMPILED[name]

    def compiled():
        torch.compiler.reset()
        return torch.compile(function, backend="eager")(torch.arange(3.0)).tolist()

    try:
        result = compiled()
    except Exception as error:
        torch_dlpack_ext.uninstall()
        try:
            compiled()
        except type(error):
            pytest.skip("this Dynamo cannot trace torch's own method either")
        raise
    assert result == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", COMPILED)
def test_torch_compile(name):
    assert_compiles_as_on_stock(name)


@pytest.mark.once
@pytest.mark.filterwarnings("ignore")
def test_that_test_finds_a_planted_fault():
    native = torch.Tensor.__dlpack__
    torch.Tensor.__dlpack__ = lambda self, **options: native(-self, **options)
    with pytest.raises(AssertionError):
        assert_compiles_as_on_stock("__dlpack__")


def test_repeatable_and_undone():
    native = torch.Tensor.__dlpack__
    torch_dlpack_ext.install(protocol=True)
    torch_dlpack_ext.install()
    assert torch.Tensor.__dlpack__ is native
    torch_dlpack_ext.uninstall()
    assert all(getattr(torch.Tensor, name) is STOCK[name] for name in NAMES)
    assert torch_dlpack_ext.install().protocol


def test_they_can_be_taken_off_alone():
    state = torch_dlpack_ext.install(protocol=False)
    assert (state.active, state.protocol) == (True, False)
    assert all(getattr(torch.Tensor, name) is STOCK[name] for name in NAMES)
    assert torch.to_dlpack is torch.utils.dlpack.to_dlpack is torch._C._to_dlpack


def test_they_do_not_come_unasked_with_another_packages_table():
    torch_dlpack_ext.uninstall()
    theirs = Table.from_buffer_copy(Table.from_address(library.obtain().table_address))
    torch.Tensor.__dlpack_c_exchange_api__ = ctypes.addressof(theirs)
    assert not torch_dlpack_ext.install().protocol
    state = torch_dlpack_ext.install(protocol=True)
    assert (state.owner, state.protocol) == ("other", True)


def test_another_packages_patch_needs_force():
    torch_dlpack_ext.uninstall()
    patch = torch.Tensor.__dlpack__ = lambda self, stream=None: None
    assert not torch_dlpack_ext.install(protocol=True).protocol
    assert torch_dlpack_ext.install(protocol=True, force=True).protocol
    torch_dlpack_ext.uninstall()
    assert torch.Tensor.__dlpack__ is patch


def test_the_environment_variable(monkeypatch):
    for value, expected in (("0", False), ("1", True), ("", True)):
        torch_dlpack_ext.uninstall()
        monkeypatch.setenv("TORCH_DLPACK_EXT_PROTOCOL", value)
        assert torch_dlpack_ext.install().protocol == expected
        assert torch_dlpack_ext.install(protocol=not expected).protocol != expected
