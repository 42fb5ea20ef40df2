"""A fast DLPack exchange table for torch.Tensor that never lies. Importing attaches it."""

import sys as _sys
import typing as _typing
import warnings as _warnings

import torch as _torch

from _torch_dlpack_ext import attach as _attach
from _torch_dlpack_ext import library as _library
from _torch_dlpack_ext import settings as _settings
from _torch_dlpack_ext import tables as _tables

from ._operator.api import custom_op
from ._operator.kernel import LazyKernel
from ._status import Status, status

__version__ = "0.1.0"
__all__ = [
    "LazyKernel",
    "Status",
    "custom_op",
    "exchange_api",
    "from_dlpack",
    "get_include",
    "install",
    "status",
    "to_dlpack",
    "uninstall",
]

_warned = False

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


def _install(force: bool, protocol: bool) -> None:
    global _warned
    _attach.install(force=force, protocol=protocol)
    _bind_conversions()
    if _library.failure is not None and not _warned and not _settings.is_set("DISABLE"):
        _warned = True
        _warnings.warn(str(_library.failure), RuntimeWarning, stacklevel=3)


def install(*, force: bool = False, protocol: bool = False) -> Status:
    """Attach our table to torch.Tensor, building the library first if need be. Repeatable.

    `force` also replaces another package's table. `protocol` also replaces Tensor.__dlpack__,
    Tensor.__dlpack_device__ and torch.utils.dlpack.to_dlpack with native ones. If the library is
    missing or fails to load, this warns once and leaves torch working as it did.
    """
    _install(force, protocol)
    return status()


def uninstall() -> None:
    """Put back what torch.Tensor had. Repeatable. A cached address of our table stays valid."""
    _attach.uninstall()


def exchange_api(cls: type = _torch.Tensor) -> _typing.Any:
    """Return the type's exchange table as a capsule, or None where it has none.

    Reads either attribute name and either form. Raises ValueError for a malformed one.
    """
    if not isinstance(cls, type):
        raise TypeError(f"expected a type, got a {type(cls).__name__} object; pass type(obj)")
    return _tables.capsule_of(cls)


def get_include() -> str:
    """Return the folder that holds the C++ kit's `dlx/` headers."""
    return str(_settings.SOURCE_DIR / "include")


def _is_command_line() -> bool:
    """Whether this import is `python -m torch_dlpack_ext`, whose commands decide about building."""
    if _sys.argv[:1] != ["-m"] or len(_sys.orig_argv) <= len(_sys.argv):
        return False
    module = _sys.orig_argv[-len(_sys.argv)]
    return module == __name__ or (module.startswith("-") and module.endswith(f"m{__name__}"))


if not _is_command_line():
    _install(force=False, protocol=False)
