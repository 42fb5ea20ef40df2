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
# For each attribute that we changed, by its owner and name: what it was, and what we made it.
_changes: dict[tuple[object, str], tuple[object, object]] = {}


def _current(owner: object, name: str) -> Any:
    return vars(owner).get(name, _ABSENT)


def _is_as_we_left_it(owner: object, name: str) -> bool:
    change = _changes.get((owner, name))
    return change is not None and _current(owner, name) is change[1]


def _replace(owner: object, name: str, value: object) -> None:
    before = _changes[owner, name][0] if _is_as_we_left_it(owner, name) else _current(owner, name)
    setattr(owner, name, value)
    _changes[owner, name] = (before, value)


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
    from torch import Tensor

    standard, legacy = _current(Tensor, STANDARD_NAME), _current(Tensor, LEGACY_NAME)
    owners = owner_of(standard), owner_of(legacy)
    if native is not None and (force or "other" not in owners):
        _replace(Tensor, STANDARD_NAME, native.table)
        _replace(Tensor, LEGACY_NAME, native.table_address)
        return
    # The table stays, but under the standard name and as a capsule, where all consumers look.
    legacy_leads = owners[0] is None or owners == ("torch", "other")
    table = legacy if legacy_leads else standard
    if legacy_leads or isinstance(table, int):
        with contextlib.suppress(ValueError):
            _replace(Tensor, STANDARD_NAME, tables.as_capsule(tables.address_of(table)))


def _attach_methods(native: Native, force: bool) -> None:
    from torch import Tensor

    for name in ("__dlpack__", "__dlpack_device__"):
        original = _current(Tensor, name)
        is_stock = getattr(original, "__globals__", {}).get("__name__") == "torch._tensor"
        if _is_as_we_left_it(Tensor, name) or not (is_stock or force):
            continue
        if name == "__dlpack__":
            import inspect

            parameters = inspect.signature(original).parameters
            stream = parameters["stream"].default if "stream" in parameters else _ABSENT
            method = native.dlpack_method(original, parameters, stream)
        else:
            method = native.dlpack_device_method(original)
        _replace(Tensor, name, functools.update_wrapper(method, original))


def _attach_to_dlpack(native: Native, force: bool) -> None:
    """nanobind calls this function when __dlpack__ has refused."""
    import torch
    import torch.utils.dlpack

    function = None
    for module in (torch.utils.dlpack, torch):
        original = _current(module, "to_dlpack")
        if _is_as_we_left_it(module, "to_dlpack") or not (original is torch._C._to_dlpack or force):
            continue
        if function is None or function.__wrapped__ is not original:
            function = functools.update_wrapper(
                native.legacy_to_dlpack_function(original), original
            )
            function.__module__, function.__qualname__ = module.__name__, "to_dlpack"  # for pickle
        _replace(module, "to_dlpack", function)


def has_native_methods() -> bool:
    from torch import Tensor

    return _is_as_we_left_it(Tensor, "__dlpack__")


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
            _attach_to_dlpack(native, force)


def uninstall() -> None:
    with library.lock:
        for (owner, name), (before, _) in _changes.items():
            if not _is_as_we_left_it(owner, name):
                continue  # what someone else has set since then stays
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)
        _changes.clear()
