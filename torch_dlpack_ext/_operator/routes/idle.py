"""An operator whose C++ kernel does nothing. csrc/operator/route/boxed.h says what it is for."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from ..native import required_native
from ..torch_internals import OUR_NAMESPACE
from .attach import find_overload
from .describe import Spec

if TYPE_CHECKING:
    from ..native_types import Route

MOST_ARGUMENTS = 8


@functools.cache
def operator() -> Any:
    name = f"{OUR_NAMESPACE}::idle"
    parameters = ", ".join(f"Tensor? x{at}=None" for at in range(MOST_ARGUMENTS))
    torch.library.define(name, f"({parameters}) -> ()")
    overload = find_overload(name)
    required_native().set_idle_operator(name, overload)
    return overload


def route_of(overload: Any) -> Route:
    """One that is attached to nothing, and so serves only those who call it."""
    return required_native().Route(Spec(overload, None, lambda: None))
