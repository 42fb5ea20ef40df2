"""What calling a C++ kernel costs with torch's conversion of the arguments, and with ours.

No clock can be put around such a kernel. So the costs are those of an operator that does nothing,
with as many arguments, measured once in this process.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

import torch

from .._operator.native import unseen
from .._operator.routes import idle
from .._operator.torch_internals import names

_ROUNDS, _CALLS = 15, 20


def cost_of(call: Callable[..., Any], count: int) -> float:
    args, samples = [torch.empty(0)] * count, []
    for _ in range(_ROUNDS):
        start = perf_counter_ns()
        for _ in range(_CALLS):
            call(*args)
        samples.append((perf_counter_ns() - start) / _CALLS)
    return statistics.median(samples)


def _measure(is_boxed: bool) -> tuple[float, float]:
    call = functools.partial(names().overload_type.__call__, idle.operator())
    if is_boxed:
        call = functools.partial(idle.route_of(idle.operator()).run, call)
    one, most = cost_of(call, 1), cost_of(call, idle.MOST_ARGUMENTS)
    each = max(most - one, 0) / (idle.MOST_ARGUMENTS - 1)
    return one - each, each


@functools.cache
def _fixed_and_each(is_boxed: bool) -> tuple[float, float]:
    return unseen(_measure)(is_boxed)


def dispatch_cost(arguments: int, is_boxed: bool) -> float:
    """In nanoseconds."""
    fixed, each = _fixed_and_each(is_boxed)
    return fixed + each * arguments
