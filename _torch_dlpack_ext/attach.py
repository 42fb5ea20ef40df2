"""Putting our table and methods on torch.Tensor, and taking them off again."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any

from . import known_code, tables
from .tables import LEGACY_NAME, STANDARD_NAME

if TYPE_CHECKING:
    from collections.abc import Container

    from ._native import Native

_ABSENT = object()
# The digest of each form of Tensor.__dlpack__, with the first torch that has that form.
_KNOWN_DLPACK = {0xF08E13C0: "2.4", 0x635D8C51: "2.6", 0x9E413D8E: "2.9", 0x19698830: "2.11"}
METHOD_NAMES = ("__dlpack__", "__dlpack_device__")
PROTOCOL_NAMES = (*METHOD_NAMES, "to_dlpack")


def _current(owner: object, name: str) -> Any:
    return vars(owner).get(name, _ABSENT)


class Patches:
    """The attributes that we changed."""

    def __init__(self) -> None:
        # By owner and name: what it was, and what we made it.
        self._changes: dict[tuple[object, str], tuple[object, object]] = {}

    def is_in_place(self, owner: object, name: str) -> bool:
        change = self._changes.get((owner, name))
        return change is not None and _current(owner, name) is change[1]

    def replace(self, owner: object, name: str, value: object) -> None:
        is_ours = self.is_in_place(owner, name)
        before = self._changes[owner, name][0] if is_ours else _current(owner, name)
        setattr(owner, name, value)
        self._changes[owner, name] = (before, value)

    def undo(self, names: Container[str] | None = None) -> None:
        """Puts back the attributes with these names, or all."""
        for owner, name in list(self._changes):
            if names is not None and name not in names:
                continue
            is_ours = self.is_in_place(owner, name)
            before, _ = self._changes.pop((owner, name))
            if not is_ours:
                continue  # what someone else has set since then stays
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)


def torch_table() -> Any:
    """The capsule of torch's own table, attached or not. None before torch 2.10."""
    import torch

    make = getattr(torch._C, "_dlpack_exchange_api", None)
    return make() if make else None


def owner_of(table: object, native: Native | None) -> str | None:
    """Whose a table attribute is: "torch_dlpack_ext", "torch", "other", or None for no table."""
    if table is None or table is _ABSENT:
        return None
    with contextlib.suppress(ValueError):
        address = tables.address_of(table)
        if native is not None and address == native.table_address:
            return "torch_dlpack_ext"
        if (own := torch_table()) is not None and address == tables.address_of(own):
            return "torch"
    return "other"


def replace_table(patches: Patches, native: Native | None, force: bool) -> bool:
    """Returns whether the table is now ours."""
    from torch import Tensor

    standard, legacy = _current(Tensor, STANDARD_NAME), _current(Tensor, LEGACY_NAME)
    owners = owner_of(standard, native), owner_of(legacy, native)
    if native is not None and (force or "other" not in owners):
        patches.replace(Tensor, STANDARD_NAME, native.table)
        patches.replace(Tensor, LEGACY_NAME, native.table_address)
        return True
    # The table stays, but under the standard name and as a capsule, where all consumers look.
    legacy_leads = owners[0] is None or owners == ("torch", "other")
    table = legacy if legacy_leads else standard
    if legacy_leads or isinstance(table, int):
        with contextlib.suppress(ValueError):
            patches.replace(Tensor, STANDARD_NAME, tables.as_capsule(tables.address_of(table)))
    return False


def _is_stock(method: object) -> bool:
    return bool(getattr(method, "__globals__", {}).get("__name__") == "torch._tensor")


def is_changed(dlpack_method: object) -> bool:
    """Whether it is torch's own __dlpack__, with rules that we do not know. Ours then calls it."""
    return _is_stock(dlpack_method) and not known_code.is_known(dlpack_method, _KNOWN_DLPACK)


def replace_methods(patches: Patches, native: Native, force: bool) -> None:
    from torch import Tensor

    for name in METHOD_NAMES:
        original = _current(Tensor, name)
        if patches.is_in_place(Tensor, name) or not (_is_stock(original) or force):
            continue
        if name == "__dlpack__":
            import inspect

            parameters = inspect.signature(original).parameters
            stream = parameters["stream"].default if "stream" in parameters else _ABSENT
            method = native.dlpack_method(original, parameters, stream, not is_changed(original))
        else:
            method = native.dlpack_device_method(original)
        patches.replace(Tensor, name, functools.update_wrapper(method, original))


def replace_to_dlpack(patches: Patches, native: Native, force: bool) -> None:
    """nanobind calls this function when __dlpack__ has refused."""
    import torch
    import torch.utils.dlpack

    function = None
    for module in (torch.utils.dlpack, torch):
        original = _current(module, "to_dlpack")
        if patches.is_in_place(module, "to_dlpack") or not (
            original is torch._C._to_dlpack or force
        ):
            continue
        if function is None or function.__wrapped__ is not original:
            function = functools.update_wrapper(
                native.legacy_to_dlpack_function(original), original
            )
            function.__module__, function.__qualname__ = module.__name__, "to_dlpack"  # for pickle
        patches.replace(module, "to_dlpack", function)
