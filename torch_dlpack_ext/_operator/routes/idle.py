"""An operator whose C++ kernel does nothing. csrc/operator/route/boxed.h says what it is for."""

from __future__ import annotations

import functools
import types
from typing import TYPE_CHECKING, Any

import torch

from ..native import native
from ..torch_internals import OUR_NAMESPACE
from .attach import find_overload
from .describe import Spec

if TYPE_CHECKING:
    from _torch_dlpack_ext._native import Route

MOST_ARGUMENTS = 8


@functools.cache
def operator() -> Any:
    module, name = native(), f"{OUR_NAMESPACE}::idle"
    assert module is not None
    parameters = ", ".join(f"Tensor? x{at}=None" for at in range(MOST_ARGUMENTS))
    torch.library.define(name, f"({parameters}) -> ()")
    overload = find_overload(name)
    module.set_idle_operator(types.SimpleNamespace(name=name, overload_name="", overload=overload))
    return overload


def route_of(overload: Any) -> Route:
    """One that is attached to nothing, and so serves only those who call it."""
    module = native()
    assert module is not None
    return module.Route(Spec(overload, None, lambda: None))
