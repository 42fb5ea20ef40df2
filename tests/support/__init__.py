"""What many tests share."""

import contextlib
import ctypes
import functools
import inspect
import os
import subprocess
import sys
import sysconfig
import textwrap
import warnings

import pytest
import torch

from _torch_dlpack_ext.tables import c_api
from tools import cxx

NATIVE = cxx.ROOT / "tests" / "native"
FORCE_ATEN = os.environ.get("TORCH_DLPACK_EXT_FORCE_ATEN") == "1"
STOCK_OWNER = "torch" if torch.__version__ >= "2.10" else None
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")

_CODES = {
    "bool": (6, 8, 1),
    **{f"int{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    "bfloat16": (4, 16, 1),
    **{f"complex{bits}": (5, bits, 1) for bits in (32, 64, 128)},
    "bcomplex32": (18, 32, 1),
    "float8_e4m3fn": (10, 8, 1),
    "float8_e4m3fnuz": (11, 8, 1),
    "float8_e5m2": (12, 8, 1),
    "float8_e5m2fnuz": (13, 8, 1),
    "float8_e8m0fnu": (14, 8, 1),
    "float4_e2m1fn_x2": (17, 4, 2),
}


def _aten_has(dtype):
    with warnings.catch_warnings(), contextlib.suppress(RuntimeError, BufferError):
        warnings.simplefilter("ignore")
        return torch.from_dlpack(torch.to_dlpack(torch.empty(1, dtype=dtype))).dtype == dtype
    return False


ALL_DTYPES = {getattr(torch, n): code for n, code in _CODES.items() if hasattr(torch, n)}
ATEN_DTYPES = {dtype: code for dtype, code in ALL_DTYPES.items() if _aten_has(dtype)}
DTYPES = ATEN_DTYPES if FORCE_ATEN else ALL_DTYPES


def needs_torch(version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs torch {version}")


def numbered(dtype, *shape):
    """A tensor of any dtype whose bytes differ."""
    count = torch.Size(shape).numel() * dtype.itemsize
    values = torch.arange(count) % (2 if dtype is torch.bool else 61)
    return values.to(torch.uint8).view(dtype).reshape(shape)


def bytes_of(tensor):
    """The values in row-major order, read by torch's own kernels."""
    size = tensor.dtype.itemsize
    strides = [stride * size for stride in tensor.stride()]
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(
        tensor.untyped_storage(),
        tensor.storage_offset() * size,
        (*tensor.shape, size),
        (*strides, 1),
    )
    return bytes(raw.flatten().tolist())


def capsule_of(foreign):
    """Without a destructor: only its consumer calls the deleter."""
    new = c_api(
        "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    )
    return new(ctypes.addressof(foreign.managed), b"dltensor_versioned", None)


def address_of(tensor):
    """Of the first element. data_ptr() would materialise a copy-on-write tensor."""
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize


def same_memory(left, right):
    return (left.device, address_of(left), left.stride()) == (
        right.device,
        address_of(right),
        right.stride(),
    )


def stock_method(name):
    """Torch's own method of Tensor, whether or not ours is attached."""
    return inspect.unwrap(getattr(torch.Tensor, name))


def same_storage(left, right):
    return left.untyped_storage()._cdata == right.untyped_storage()._cdata


def assert_refused(outcome, words, kind=BufferError):
    assert outcome.code == -1
    assert type(outcome.error) is kind
    assert words in str(outcome.error)
    assert "\n" not in str(outcome.error)


def search_path(*first):
    return os.pathsep.join(map(str, (*first, cxx.ROOT, cxx.ROOT / "tests")))


def environment(**changes):
    """For a child process that can import the test helpers. None removes a variable."""
    merged = {**os.environ, "PYTHONPATH": search_path(), **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(*command, check=True, cwd="/", new_session=False, **changes):
    result = subprocess.run(
        list(map(str, command)),
        env=environment(**changes),
        cwd=cwd,
        capture_output=True,
        text=True,
        start_new_session=new_session,
    )
    assert not check or result.returncode == 0, (
        f"{result.returncode}\n{result.stdout}\n{result.stderr}"
    )
    return result


def run_python(code, python=sys.executable, **options):
    return run(python, "-c", textwrap.dedent(code), **options)


def threads_library(with_gil):
    return (ctypes.PyDLL if with_gil else ctypes.CDLL)(str(cxx.shared(NATIVE / "threads.cpp")))


def echo(*arguments):
    import tvm_ffi

    return tvm_ffi.get_global_func("testing.echo")(*arguments)


def as_torch(kept):
    """A tvm-ffi tensor, as the table imports it when a kernel returns it."""
    import tvm_ffi

    return tvm_ffi.convert(lambda _: kept)(torch.empty(0))


def kit_example(name):
    return cxx.module(cxx.ROOT / "examples/kit" / f"{name}.cpp")


def typed_kernels():
    return cxx.nanobind_module(NATIVE / "typed_kernels.cpp", ["-O0"])


def typed_example():
    return cxx.nanobind_module(cxx.ROOT / "examples/typed/rmsnorm.cpp", ["-O0"])


def multiply_add_path():
    return cxx.shared(cxx.ROOT / "examples/tvm_ffi_kernel/kernel.cpp", cxx.tvm_ffi_flags())


def multiply_add():
    """The demo's kernel."""
    import tvm_ffi

    return tvm_ffi.load_module(str(multiply_add_path())).multiply_add


@functools.cache
def probe_kernels():
    import tvm_ffi

    library = cxx.shared(NATIVE / "tvm_ffi_probes.cpp", cxx.tvm_ffi_flags())
    return tvm_ffi.load_module(str(library))
