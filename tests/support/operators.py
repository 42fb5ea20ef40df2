"""What the operator tests share."""

import functools
import itertools
import sys

import pytest
import torch

from torch_dlpack_ext import custom_op, explain, status

_numbers = itertools.count()


def need_library():
    """`make fallbacks` runs the tests without it. A test's values are checked up to this call."""
    if not status().active:
        pytest.skip("needs our library")


def define(function, *, mutates_args=(), **options):
    return custom_op(f"test::op{next(_numbers)}", function, mutates_args=mutates_args, **options)


def through_dispatcher(operator):
    """We take only the class's C slot, so its __call__ in Python is torch's own way."""
    overload = getattr(operator, "_opoverload", operator)
    return functools.partial(type(overload).__call__, overload)


def _by_built_keywords(overload, /, *args, **kwargs):
    """Such names are not interned."""
    return overload.overloadpacket(*args, **{f"{k} "[:-1]: v for k, v in kwargs.items()})


ROUTES = {"direct": lambda operator: operator, "registered": through_dispatcher}
FORMS = {
    "object": lambda operator: operator if callable(operator) else operator._opoverload,
    "packet": lambda operator: operator._opoverload.overloadpacket,
    "overload": lambda operator: operator._opoverload,
    "built keywords": lambda operator: functools.partial(_by_built_keywords, operator._opoverload),
}


def python_frames_of(call):
    """The names of the Python functions that run during the call, to show that none of ours do."""
    need_library()
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return names[1:]


def route_of(operator, /, *args, **kwargs):
    need_library()
    return explain(operator, *args, **kwargs).route


def is_direct(operator, /, *args, **kwargs):
    return route_of(operator, *args, **kwargs) == "direct"


def leaf(*shape):
    return torch.linspace(0.5, 1.5, torch.Size(shape).numel()).double().view(shape).requires_grad_()


def unseen(tensor):
    """As a compiled kernel writes, behind autograd's back."""
    return tensor.detach().numpy()
