"""A kernel that is compiled or loaded at its first call, or at the first with each key."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..native import ForkSafeLock
from ..schema.named_sizes import NamedSizes
from ..schema.shapes import Shapes
from ..schema.signature import Signature
from .compilers import is_kernel

MOST_PARTS = 16  # kMostParts in csrc/operator/kernel/variants.h
Key = tuple[Any, ...]


class LazyKernel:
    """A kernel that is compiled or loaded at its first call.

    `load` returns the kernel. It runs at the first call with real tensors, and again only if it
    raised. A tvm-ffi function is from then on called as if it had been given itself.

    With a `key`, such as `["x.dtype", "d"]`, `load` runs once for each combination of these values,
    and gets them as its arguments. A part is the dtype of a tensor argument, a size that the
    operator's `shapes` names, or an argument that is an int, a bool, a dtype or a string. Each
    kernel is kept for good.
    """

    def __init__(self, load: Callable[..., Any], key: str | Iterable[str] = ()) -> None:
        if not callable(load):
            raise TypeError(f"LazyKernel got {load!r}; give a function that returns the kernel")
        parts = tuple(key) if isinstance(key, Iterable) and not isinstance(key, str) else (key,)
        if not all(isinstance(part, str) for part in parts):
            raise TypeError(f"LazyKernel got the key {key!r}; give names, such as ['x.dtype', 'd']")
        if isinstance(key, set | frozenset) and len(key) > 1:
            raise TypeError(f"LazyKernel got the key {key!r}, which has no order; give a list")
        if len(parts) > MOST_PARTS:
            raise ValueError(f"LazyKernel got a key of {len(parts)} parts; give up to {MOST_PARTS}")
        self._load, self._key = load, parts
        self._lock = ForkSafeLock()
        self._kernels: dict[Key, Any] = {}

    def _loaded(self, key: Key = ()) -> Any:
        # A kernel that has been loaded does not wait for another one's compiler.
        if key in self._kernels:
            return self._kernels[key]
        with self._lock:
            if key not in self._kernels:
                kernel = self._load(*key)
                if not is_kernel(kernel):
                    raise TypeError(f"{self._load!r} returned {kernel!r}; return the kernel")
                self._kernels[key] = kernel
            return self._kernels[key]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._key:
            raise TypeError(
                f"only an operator can read the key {list(self._key)}; "
                "give the LazyKernel to custom_op, and call the result"
            )
        return self._loaded()(*args, **kwargs)


class Source(enum.IntEnum):
    """As in csrc/operator/kernel/variants.h."""

    DTYPE = 0
    ARGUMENT = 1
    SIZE = 2


class KeyPart(NamedTuple):
    source: Source
    name: str
    at: int
    """The operator's parameter, or the number of a size's name."""

    def value_in(self, values: Sequence[Any], sizes: NamedSizes) -> Any:
        if self.source is Source.DTYPE:
            return None if values[self.at] is None else values[self.at].dtype
        return sizes[self.at] if self.source is Source.SIZE else values[self.at]


def read_key(kernel: LazyKernel, signature: Signature, shapes: Shapes) -> tuple[KeyPart, ...]:
    parts = {n: KeyPart(Source.SIZE, n, at) for n, at in shapes.certain.items() if n.isidentifier()}
    for at, each in enumerate(signature.parameters):
        if each.type.is_one("Tensor"):
            parts[f"{each.name}.dtype"] = KeyPart(Source.DTYPE, each.name, at)
        elif each.type.is_one("ScalarType", "str") or (
            each.type.is_one("int", "SymInt", "bool") and not each.type.may_be_none
        ):
            parts[each.name] = KeyPart(Source.ARGUMENT, each.name, at)
    for name in kernel._key:
        if name not in parts:
            is_argument = any(each.name == name for each in signature.parameters)
            other = (
                "make that argument an int, a dtype or a str"
                if is_argument
                else "name that size in `shapes`"
            )
            raise ValueError(
                f"the LazyKernel of {signature.name} has {name!r} in its key; "
                f"use one of {list(parts)}, or {other}"
            )
    return tuple(parts[name] for name in kernel._key)
