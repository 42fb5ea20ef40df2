"""Tensors whose memory is not simply their values."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


class Unwrapping(torch.Tensor):
    """A wrapper whose operators give plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        return func(*args, **kwargs)


class Subclass(torch.Tensor):
    pass


class Weight(torch.nn.Parameter):
    """Overrides nothing."""


class ForbiddenDispatch(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        raise AssertionError(f"the mode saw {func}")


class ForbiddenFunctions(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        raise AssertionError(f"the mode saw {func}")


def conjugated():
    return torch.tensor([1 + 2j]).conj()


def negated():
    return conjugated().imag


def wrapper(*shape):
    return torch.Tensor._make_wrapper_subclass(Wrapper, shape)


# Before 2.9, torch's own __dlpack__ refuses a shrunk storage, and its error stands.
SHRUNK_ERROR = BufferError if torch.__version__ >= "2.9" else RuntimeError


def shrunk(size):
    view = torch.ones(4, 6)[2]
    view.untyped_storage().resize_(size)
    return view


def _under(make_mode):
    def call(function):
        with make_mode():
            return function()

    return call


def _inside(transform):
    def call(function):
        results = []
        transform(lambda x: (results.append(function()), x.sum())[1])(torch.ones(2, 3))
        return results[0]

    return call


def _fake_mode():
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode()


# Each calls a function with a mode or a transform active.
CONTEXTS = {
    "dispatch mode": _under(ForbiddenDispatch),
    "function mode": _under(ForbiddenFunctions),
    "fake mode": _under(_fake_mode),
    "meta default": _under(lambda: torch.device("meta")),
    "inference": _under(torch.inference_mode),
    "autocast": _under(lambda: torch.autocast("cpu")),
    "vmap": _inside(torch.vmap),
    "grad": _inside(torch.func.grad),
    "functionalize": _inside(torch.func.functionalize),
}
