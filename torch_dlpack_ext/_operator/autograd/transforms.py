"""Forward mode, and the transforms of torch.func.

Under a transform, torch calls our autograd kernel once for each level of `grad` or `jvp`, with that
level's tensors, as it calls the kernels of its own operators. So the node is recorded at that level
alone, and its forward goes on to the next. `vmap` needs nothing from us.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import forward_ad

from .. import torch_internals
from ..native import native
from ..torch_internals import names
from .lists import map_kept


def _unpack(tensor: torch.Tensor) -> Any:
    # The caller may have excluded these keys, which reading a tangent needs.
    keys, exclude = names().key, names().set_excluded
    with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False):
        return forward_ad.unpack_dual(tensor, level=0)  # type: ignore[no-untyped-call]


def any_has_tangent(tensors: Iterable[torch.Tensor]) -> bool:
    if not (native() or torch_internals).is_in_dual_level():
        return False
    dense = (each for each in tensors if each.layout is torch.strided and not each.is_inference())
    return any(_unpack(each).tangent is not None for each in dense)


def apply_at_this_level(function_class: Any, *inputs: Any) -> Any:
    if not names().is_transforming():
        return torch_internals.apply_of(function_class)(*inputs)
    with names().at_one_level():
        return torch_internals.apply_of(torch_internals.for_one_level(function_class))(*inputs)


def for_the_next_level(run: Callable[..., Any]) -> Callable[..., Any]:
    """A Function's forward runs with both modes of autograd off, but the next level needs them."""
    if not names().is_transforming():
        return run
    reverse, forward = torch.is_grad_enabled(), names().is_forward_mode_on()

    def run_in_the_callers_modes(**arguments: Any) -> Any:
        with torch.set_grad_enabled(reverse), names().set_forward_mode(forward):
            return run(**arguments)

    return run_in_the_callers_modes


class _SetUps(threading.local):
    levels: tuple[int, ...] = ()
    """Those at which a setup_context is running."""


_set_ups = _SetUps()


def is_setting_up() -> bool:
    """Whether a setup_context makes this call. At its own level that call is not recorded."""
    return bool(_set_ups.levels) and torch_internals.level_of_transform() in _set_ups.levels


def with_history_outside(setup: Callable[..., Any]) -> Callable[..., Any]:
    """An outer transform differentiates the backward, and so all that setup_context computes.

    A sine's may call a cosine whose own calls the sine. That ends, since each goes down one level.
    """
    if not names().is_transforming():
        return setup
    run = for_the_next_level(setup)

    def set_up(**arguments: Any) -> None:
        before = _set_ups.levels
        _set_ups.levels = (*before, torch_internals.level_of_transform())
        try:
            run(**arguments)
        finally:
            _set_ups.levels = before

    return set_up


def _primal(value: Any) -> Any:
    is_dual = isinstance(value, torch.Tensor) and any_has_tangent([value])
    return _unpack(value).primal if is_dual else value


class _ContextOfPrimals:
    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return map_kept(_primal, getattr(self._context, name))


def run_jvp(formula: Callable[..., Any], context: Any, tangents: Iterable[Any]) -> Any:
    """Torch turns forward mode off here, so that jvp(jvp(...)) of a Function is silently zero.

    We turn it on for the other levels, and keep this level's tangents from the formula instead.
    """
    if not names().is_transforming():
        return formula(context, *tangents)
    with names().set_forward_mode(True):
        return map_kept(_primal, formula(_ContextOfPrimals(context), *tangents))
