"""Seeded schemas, arguments and contexts: our custom_op against torch's, and accelerate() against
the same operators without it. test_routes.py has one chosen case for each condition of a route."""

import collections
import os
import types
from random import Random

import pytest
import torch

from support.operator_programs import CONTEXTS, Definition, Described, is_available, observe
from support.operators import FORMS, route_of, through_dispatcher
from torch_dlpack_ext import accelerate, custom_op

SEED = os.environ.get("DIFFERENTIAL_SEED", "0")
# `make matrix` runs a part of the operators.
OPERATORS, CALLS = (40 if os.environ.get("DIFFERENTIAL_STEP", "1") == "1" else 20), 5
WITHOUT_GRADIENTS = ("no_grad", "inference", "below autograd", "no versions")
NO_KERNEL_RUNS = ("another kernel", "no backend")
contexts = pytest.mark.parametrize("context", [*filter(is_available, CONTEXTS)])


def draw_call(definition, state, *seed):
    random = Random(f"{SEED} {seed}")
    state.fault = definition.draw_fault(random)
    form = random.choice([*FORMS])
    if form == "built keywords" and "skipped frame" in seed:
        form = "packet"  # that form has a frame of its own, which Dynamo would compile
    return form, *definition.draw_arguments(random)


def values_of(seen):
    """An observation without what gradients change: versions, requires_grad and grad_fn."""
    if isinstance(seen, Described):
        return seen.kind, seen.is_negated, seen.content
    if isinstance(seen, dict):
        return {key: values_of(each) for key, each in seen.items()}
    return [*map(values_of, seen)] if isinstance(seen, list | tuple) else seen


def assert_same_values(seen, torchs, context):
    """Where we keep a gradient that torch drops, we may refuse, but never compute otherwise."""
    if ("raised", RuntimeError) not in (seen["result"], torchs["result"]):
        shows_gradients = context in ("backward", "make_fx", "profiler")
        parts = ["after"] if shows_gradients else ["after", "kernel", "result"]
        assert [values_of(seen[it]) for it in parts] == [values_of(torchs[it]) for it in parts]


@contexts
def test_a_call_is_what_torchs_would_be(context):
    state, succeeded, routes = types.SimpleNamespace(), 0, collections.Counter()
    count, calls = (8, 2) if context == "skipped frame" else (OPERATORS, CALLS)
    for number in range(count * (4 if context == "backward" else 1)):
        definition = Definition.draw(Random(f"{SEED} {context} {number}"), f"op{number}")
        ours = definition.define(custom_op, "ours", state)
        stock = definition.define(torch.library.custom_op, "stock", state)
        for call in range(calls):
            form, args, kwargs = draw_call(definition, state, context, number, call)
            departs = context not in WITHOUT_GRADIENTS and definition.departs_from_torch(
                args, kwargs
            )
            routes[route_of(ours, *args, **kwargs)] += 1
            seen = observe(ours, FORMS[form](ours), state, context, args, kwargs)
            # From 2.14, only torch's packet always checks results and tells the profiler.
            _, args, kwargs = draw_call(definition, state, context, number, call)
            expected = observe(stock, FORMS["packet"](stock), state, context, args, kwargs)
            if departs:
                assert_same_values(seen, expected, context)
                # For the gradients, test_in_place.py has torch's own operators as the reference.
                _, args, kwargs = draw_call(definition, state, context, number, call)
                expected = observe(ours, through_dispatcher(ours), state, context, args, kwargs)
            is_traced_string = state.fault == "string" and context == "make_fx"
            if is_traced_string and expected["result"] == ("raised", AssertionError):
                # Torch 2.14 lets the bad result through, and the tracer then trips over it.
                expected["result"] = "raised", RuntimeError
            assert seen == expected, f"{definition.source()}\n{definition}\n{form}, {state.fault}"
            succeeded += bool(seen["kernel"])
    assert succeeded > count * calls / 5 or context in NO_KERNEL_RUNS
    assert len(routes) == 3 or context == "skipped frame"


@contexts
@pytest.mark.parametrize("way", ["custom_op", "impl", "register_kernel", "composite"])
def test_accelerating_changes_nothing(way, context):
    state, routes = types.SimpleNamespace(), collections.Counter()
    library = torch.library.Library("stock", "FRAGMENT")
    count, calls = (3, 2) if context == "skipped frame" else (OPERATORS // 4, CALLS)
    for number in range(count * (8 if context == "backward" else 1)):
        definition = Definition.draw(Random(f"{SEED} {way} {context} {number}"), f"op{number}")
        if way == "custom_op":
            operator = definition.define(torch.library.custom_op, "stock", state)
        else:
            operator = definition.define_in(library, way, state)
        for call in range(calls):
            form, args, kwargs = draw_call(definition, state, way, context, number, call)
            expected = observe(operator, FORMS["packet"](operator), state, context, args, kwargs)
            with accelerate("stock"):
                _, args, kwargs = draw_call(definition, state, way, context, number, call)
                route = route_of(operator._opoverload, *args, **kwargs)
                # The two forms themselves differ from torch 2.14 on, as said above.
                is_same_as_packet = torch.__version__ < "2.14" or way != "custom_op"
                form = (
                    form
                    if is_same_as_packet or not (state.fault or context == "profiler")
                    else "packet"
                )
                seen = observe(operator, FORMS[form](operator), state, context, args, kwargs)
            assert seen == expected, f"{definition.source()}\n{definition}\n{form}, {state.fault}"
            routes[route] += 1
    assert routes["direct"] > 0 or context == "skipped frame"
