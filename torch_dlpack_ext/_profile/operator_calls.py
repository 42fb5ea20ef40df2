"""Counts the calls of operators. Each takes the route that it would take without the profile."""

from __future__ import annotations

import functools
from time import perf_counter_ns
from typing import Any

from .._accelerate import is_accelerated, namespace_of
from .._operator.explain import decide, describe_decision
from .._operator.native import lock, unless_frames_are_hooked, unseen
from .._operator.routes import attach
from .._operator.routes.attach import Attachment
from .._operator.torch_internals import OUR_NAMESPACE
from .clock import Clock, Function
from .conversion_cost import dispatch_cost
from .kernel_clock import KernelClocks
from .ledger import Outcome


class OperatorCalls:
    def __init__(self, clock: Clock) -> None:
        self._clock, self._kernels = clock, KernelClocks(clock.timed)
        self._reasons: dict[object, str] = {}
        self._clocked: dict[Attachment, object] = {}

    def start(self) -> None:
        attach.set_observer(self._observer_of)
        attach.set_newcomer_hook(self._watch, is_wanted=True)

    def stop(self) -> None:
        self._kernels.remove_all()
        self._clocked.clear()
        attach.set_newcomer_hook(self._watch, is_wanted=False)
        attach.set_observer(None)

    def _watch(self, operator: Any) -> None:
        start, namespace = perf_counter_ns(), namespace_of(operator)
        if namespace != OUR_NAMESPACE:
            attach.attach_to_foreign(operator, is_active=is_accelerated(namespace))
        self._clock.setting_up += perf_counter_ns() - start

    def _observer_of(self, operator: Any, attachments: list[Attachment]) -> Function:
        registered = functools.partial(type(operator).__call__, operator)
        observe = functools.partial(self._observe, registered, attachments)
        return unless_frames_are_hooked(observe, registered)

    def _add_clocks(self, attachment: Attachment) -> None:
        with lock:
            self._kernels.add(attachment)
            self._clocked[attachment] = attachment.route

    def _observe(
        self, call: Function, attachments: list[Attachment], /, *args: Any, **kwargs: Any
    ) -> Any:
        def split(spent: float, kernel: float | None) -> tuple[float, float]:
            # Deciding is most of what the direct route does.
            if kernel is not None or (attachment.spec.python_kernels and route == "registered"):
                return spent - (kernel or 0), deciding
            if route not in ("boxed", "registered"):  # a tvm-ffi function, which has no clock
                return deciding, deciding
            count = len(args) + len(kwargs)
            return dispatch_cost(count, went_fast), dispatch_cost(count, is_boxed=True)

        if self._clock.skips_call():
            return call(*args, **kwargs)
        entered = perf_counter_ns()
        decision = attachment, route, _, _ = decide(attachments, args, kwargs)
        deciding = perf_counter_ns() - entered
        if not attachment.is_attached or attachment.spec.name.startswith(f"{OUR_NAMESPACE}::"):
            return call(*args, **kwargs)
        if self._clocked.get(attachment) is not attachment.route:
            unseen(self._add_clocks)(attachment)
        outcome = self._outcome_of(decision, len(attachments), args, kwargs)
        if went_fast := outcome.route in ("ours", "accelerated"):
            call = functools.partial(attachment.route.run, call)
        call = functools.partial(call, *args, **kwargs)
        return self._clock.count(attachment, entered, call, lambda: outcome, split)

    def _outcome_of(
        self, decision: Any, overloads: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Outcome:
        attachment, route, *cause = decision
        name = attachment.spec.signature.name
        if route != "registered":
            if not attachment.is_active:
                return Outcome(name, "could be accelerated", is_estimate=route == "boxed")
            return Outcome(name, "ours" if attachment.is_ours else "accelerated")
        if overloads > 1 and not attachment.spec.python_kernels:
            name = attachment.spec.name  # only torch knows which overload it picks
        if (key := (name, *cause)) not in self._reasons:
            self._reasons[key] = describe_decision(decision, args, kwargs).reason
        return Outcome(name, "registered", self._reasons[key])
