"""Cheaper kernel calls from PyTorch.

With nothing but the install, tvm-ffi's calls and `from_dlpack` in NumPy and JAX take torch's
tensors faster and more safely. `accelerate` and `custom_op` speed up Triton launches and operators.
"""

import importlib.metadata as _metadata
import sys as _sys
import typing as _typing
import warnings as _warnings

from _torch_dlpack_ext import kit as _kit


def _is_command_line() -> bool:
    """Whether this import is `python -m torch_dlpack_ext`, whose commands decide about building."""
    if _sys.argv[:1] != ["-m"] or len(_sys.orig_argv) <= len(_sys.argv):
        return False
    module = _sys.orig_argv[-len(_sys.argv)]
    return module == __name__ or (module.startswith("-") and module.endswith(f"m{__name__}"))


# These two need no torch.
if _is_command_line() and _sys.argv[1:] in (["includes"], ["cmakedir"]):
    _sys.exit(_kit.run_command(_sys.argv[1]))

import torch as _torch

from _torch_dlpack_ext import library as _library
from _torch_dlpack_ext import settings as _settings
from _torch_dlpack_ext import tables as _tables

from ._accelerate import Acceleration, accelerate
from ._accelerate import accelerate_from_environment as _accelerate_from_environment
from ._operator.custom_op import custom_op
from ._operator.defining.registry import _unpickle_operator  # noqa: F401
from ._operator.explain import Explanation, explain
from ._operator.kernels.lazy import LazyKernel
from ._operator.load_operators import load_operators
from ._profile.profiler import Profile, profile
from ._profile.workers import profile_from_environment as _profile_from_environment
from ._status import Status, status

try:
    __version__ = _metadata.version("torch-dlpack-ext")
except _metadata.PackageNotFoundError:  # a copy that was never installed
    __version__ = "0+unknown"

__all__ = [
    "Acceleration",
    "Explanation",
    "LazyKernel",
    "Profile",
    "Status",
    "accelerate",
    "custom_op",
    "exchange_api",
    "explain",
    "from_dlpack",
    "get_include",
    "install",
    "load_operators",
    "profile",
    "status",
    "to_dlpack",
    "uninstall",
]

if _typing.TYPE_CHECKING:
    from _torch_dlpack_ext._native import from_dlpack, to_dlpack
else:
    # Stand-ins, until _bind_conversions() puts the C functions here.

    def from_dlpack(ext_tensor: object, **options: object) -> _torch.Tensor:
        """Return a torch.Tensor on the memory of any DLPack producer or capsule."""
        return _library.obtain().from_dlpack(ext_tensor, **options)

    def to_dlpack(tensor: _torch.Tensor, /, **options: object) -> object:
        """Return a DLPack capsule on the tensor's memory."""
        return _library.obtain().to_dlpack(tensor, **options)


def _bind_conversions() -> None:
    if native := _library.loaded:
        for name in ("from_dlpack", "to_dlpack"):
            globals()[name] = getattr(native, name)
            globals()[name].__module__ = __name__  # where pickle finds it in a new process


def _install(*, force: bool = False, protocol: bool | None = None) -> None:
    for message in _settings.unreadable_switches():
        _warnings.warn(message, RuntimeWarning, stacklevel=3)
    _library.install(force=force, protocol=protocol)
    _bind_conversions()
    _library.warn_of_failure(stacklevel=3)


def install(*, force: bool = False, protocol: bool | None = None) -> Status:
    """Attach our table to torch.Tensor, building the library first if need be. Repeatable.

    The native Tensor.__dlpack__, Tensor.__dlpack_device__ and torch.utils.dlpack.to_dlpack come
    with it, unless TORCH_DLPACK_EXT_PROTOCOL is 0. `protocol=False` leaves them out, or takes them
    off again, and `protocol=True` attaches them in any case. `force` also replaces another
    package's table and methods. If the library is missing or fails to load, this warns once and
    leaves torch working as it did.
    """
    _install(force=force, protocol=protocol)
    return status()


def uninstall() -> None:
    """Put back what torch.Tensor had. Repeatable. A cached address of our table stays valid."""
    _library.uninstall()


def exchange_api(cls: type = _torch.Tensor) -> _typing.Any:
    """Return the type's exchange table as a capsule, or None where it has none.

    Reads either attribute name and either form. Raises ValueError for a malformed one.
    """
    if not isinstance(cls, type):
        raise TypeError(f"expected a type, got a {type(cls).__name__} object; pass type(obj)")
    return _tables.capsule_of(cls)


def get_include() -> str:
    """Return the folder that holds the C++ kit's `dlx/` headers.

    Importing this package may compile its library. To ask without that, run
    `python -m torch_dlpack_ext includes` or `cmakedir`.
    """
    return str(_kit.include_dir())


if not _is_command_line():
    _install()
    _accelerate_from_environment()
    _profile_from_environment()
