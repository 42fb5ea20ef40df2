"""What the operator tests share."""

import itertools
import sys

from torch_dlpack_ext import custom_op

_numbers = itertools.count()


def define(function, *, mutates_args=(), **options):
    return custom_op(f"test::op{next(_numbers)}", function, mutates_args=mutates_args, **options)


def through_dispatcher(operator):
    """The packet resolves overloads in C++, so its calls always take the registered route."""
    return operator._opoverload.overloadpacket


ROUTES = {"direct": lambda operator: operator, "registered": through_dispatcher}


def python_frames_of(call):
    """The names of the Python functions that run during the call."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return names[1:]


def is_direct(call):
    return "backend_impl" not in python_frames_of(call)
