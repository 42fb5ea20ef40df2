"""Putting our table and methods on torch.Tensor, and taking them off again."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any

from . import library, settings, tables
from .tables import LEGACY_NAME, STANDARD_NAME

if TYPE_CHECKING:
    from ._native import Native

_ABSENT = object()
# For each attribute that we changed: what it was, and what we made it.
_changes: dict[str, tuple[object, object]] = {}


def _current(name: str) -> Any:
    import torch

    return vars(torch.Tensor).get(name, _ABSENT)


def _is_as_we_left_it(name: str) -> bool:
    return name in _changes and _current(name) is _changes[name][1]


def _replace(name: str, value: object) -> None:
    import torch

    before = _changes[name][0] if _is_as_we_left_it(name) else _current(name)
    setattr(torch.Tensor, name, value)
    _changes[name] = (before, value)


def torch_table() -> Any:
    """The capsule of torch's own table, attached or not. None before torch 2.10."""
    import torch

    make = getattr(torch._C, "_dlpack_exchange_api", None)
    return make() if make else None


def owner_of(table: object) -> str | None:
    """Whose a table attribute is: "torch_dlpack_ext", "torch", "other", or None for no table."""
    if table is None or table is _ABSENT:
        return None
    with contextlib.suppress(ValueError):
        address = tables.address_of(table)
        if library.loaded is not None and address == library.loaded.table_address:
            return "torch_dlpack_ext"
        if (own := torch_table()) is not None and address == tables.address_of(own):
            return "torch"
    return "other"


def _attach_table(native: Native | None, force: bool) -> None:
    standard, legacy = _current(STANDARD_NAME), _current(LEGACY_NAME)
    owners = owner_of(standard), owner_of(legacy)
    if native is not None and (force or "other" not in owners):
        _replace(STANDARD_NAME, native.table)
        _replace(LEGACY_NAME, native.table_address)
        return
    # The table stays, but under the standard name and as a capsule, where all consumers look.
    legacy_leads = owners[0] is None or owners == ("torch", "other")
    table = legacy if legacy_leads else standard
    if legacy_leads or isinstance(table, int):
        with contextlib.suppress(ValueError):
            _replace(STANDARD_NAME, tables.as_capsule(tables.address_of(table)))


def _attach_methods(native: Native, force: bool) -> None:
    for name in ("__dlpack__", "__dlpack_device__"):
        original = _current(name)
        is_stock = getattr(original, "__globals__", {}).get("__name__") == "torch._tensor"
        if _is_as_we_left_it(name) or not (is_stock or force):
            continue
        if name == "__dlpack__":
            import inspect

            method = native.dlpack_method(original, inspect.signature(original).parameters)
        else:
            method = native.dlpack_device_method(original)
        _replace(name, functools.update_wrapper(method, original))


def has_native_methods() -> bool:
    return _is_as_we_left_it("__dlpack__")


def install(*, force: bool = False, protocol: bool = False, build: bool = True) -> None:
    """Leaves the reason in library.failure where the library cannot be had."""
    if settings.is_set("DISABLE"):
        return
    native = None
    with contextlib.suppress(library.UnavailableError):
        native = library.obtain(build=build)
    with library.lock:
        _attach_table(native, force)
        if native is not None and (protocol or settings.is_set("PROTOCOL")):
            _attach_methods(native, force)


def uninstall() -> None:
    import torch

    with library.lock:
        # What someone else has set since then stays.
        for name in filter(_is_as_we_left_it, _changes):
            before = _changes[name][0]
            if before is _ABSENT:
                delattr(torch.Tensor, name)
            else:
                setattr(torch.Tensor, name, before)
        _changes.clear()
