"""Which table is active, and why."""

import contextlib
import dataclasses

import torch

from _torch_dlpack_ext import attach, fingerprint, library, settings, tables

from ._accelerate import accelerated_namespaces
from ._operator import self_test
from ._triton import attach as triton

_NEWEST_TESTED = (2, 16)


@dataclasses.dataclass(frozen=True)
class Status:
    """The state of torch.Tensor. A consumer may still use a table that it cached earlier."""

    active: bool
    """Whether the table is ours."""
    owner: str | None
    """"torch_dlpack_ext", "torch" or "other"; None where there is no table."""
    version: tuple[int, int] | None
    """The table's DLPack version."""
    library: str | None
    """The path of our library, if it is loaded."""
    protocol: bool
    """Whether Tensor.__dlpack__ is our native method."""
    reason: str | None
    """Why the table is not ours."""
    remedy: str | None
    """What would make it ours."""
    searched: dict[str, str]
    """Each folder in which the library was looked for, and what was there."""
    caution: str | None = None
    """Names a switch whose value cannot be read, and a torch that we do not fully know."""
    operators: str | None = None
    """Why some or all operators have no direct route. It is known from the first definition on."""
    accelerated: tuple[str, ...] = ()
    """The namespaces that accelerate() or TORCH_DLPACK_EXT_ACCELERATE has been given."""
    tvm_ffi: str | None = None
    """Why we leave the bare calls of tvm-ffi to it. Its release is known once it is imported."""
    triton: str | None = None
    """Why we leave Triton's launches to it."""


def _explain(owner: str | None) -> tuple[str | None, str | None]:
    if owner == "torch_dlpack_ext":
        return None, None
    if settings.is_set("DISABLE"):
        return f"{settings.spelling('DISABLE')} is set", "unset TORCH_DLPACK_EXT_DISABLE"
    if failure := library.failure:
        return failure.cause, failure.remedy
    if owner == "other":
        return "another package attached its table", "call torch_dlpack_ext.install(force=True)"
    return "ours was uninstalled", "call torch_dlpack_ext.install()"


def _caution() -> str | None:
    cautions = settings.unreadable_switches()
    if fingerprint.torch_release() > _NEWEST_TESTED:
        major, minor = _NEWEST_TESTED
        cautions.append(
            f"torch {torch.__version__} is newer than any that this package was tested with "
            f"({major}.{minor}); upgrade the package, or run `python -m torch_dlpack_ext check`"
        )
    if library.has_native_methods() and attach.is_changed(torch.Tensor.__dlpack__):
        cautions.append(
            "this torch's Tensor.__dlpack__ is not one that we know, so ours checks the tensor "
            "and then calls it, which is slower; upgrade the package"
        )
    return ". ".join(cautions) or None


def status() -> Status:
    """Report whose table torch.Tensor has now and, if it is not ours, why. Changes nothing."""
    with library.lock:
        table = tables.attribute_of(torch.Tensor)
        owner = attach.owner_of(table, library.loaded)
        chain = []
        with contextlib.suppress(ValueError):
            chain = tables.version_chain(tables.address_of(table))
        reason, remedy = _explain(owner)
        return Status(
            active=owner == "torch_dlpack_ext",
            owner=owner,
            version=chain[0][1] if chain else None,
            library=library.loaded.__file__ if library.loaded else None,
            protocol=library.has_native_methods(),
            reason=reason,
            remedy=remedy,
            searched={str(folder): found for folder, found in library.searched.items()},
            caution=_caution(),
            operators=self_test.known_problem(),
            accelerated=accelerated_namespaces(),
            tvm_ffi=library.why_not_tvm_ffi(),
            triton=triton.why_not(),
        )
