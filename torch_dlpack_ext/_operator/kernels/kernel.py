"""A kernel as the library calls it, and what its result may be."""

from __future__ import annotations

import enum
import reprlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from ..schema.convention import Convention
from ..schema.outputs import Output
from ..schema.shapes import Shapes
from ..schema.signature import Signature, tensors_in
from . import tvm
from .lazy import KeyPart

if TYPE_CHECKING:
    from ..native_types import VariantSpec

MOST_ARGUMENTS = 128  # kMostArguments in csrc/operator/signature.h
_AGREE = "make the kernel and the schema agree"


class ResultError(RuntimeError, ValueError):
    """A kernel's result does not fit the schema. Torch's versions raise either type."""


class Aliases(enum.IntEnum):
    """How a result may share memory with an argument or with another result."""

    ALLOWED = 0
    NO_COMMON_STORAGE = 1
    NO_COMMON_MEMORY = 2


def _spell(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return "a tensor"
    return f"{len(value)} values" if isinstance(value, tuple | list) else reprlib.repr(value)


class Kernel:
    """As it stands, a function that someone else has registered with the dispatcher."""

    outputs: tuple[Output, ...] = ()
    shapes: Shapes | None = None
    key: tuple[KeyPart, ...] = ()
    """What picks one of its `variants` for a call. It needs `shapes`."""
    tvm: tvm.Function | None = None
    translate_memory_error: Callable[[MemoryError], None] | None = None
    obstacle: str | None = None
    """Why only the dispatcher can call it."""

    def __init__(
        self, function: Callable[..., Any], signature: Signature, aliases: Aliases
    ) -> None:
        self.function, self.signature, self.aliases = function, signature, aliases
        self.convention = Convention.of_dispatcher(signature)

    @property
    def variants(self) -> Sequence[VariantSpec]:
        return ()

    def _has_items(self, result: object) -> bool:
        return isinstance(result, Sequence | torch.Tensor)

    def check_result(self, result: Any, outputs: Any = None) -> Any:
        """Returns several results as a tuple. `outputs` are those that the operator allocated."""
        types = self.signature.results
        if outputs is not None:
            returned = result if isinstance(result, tuple | list) else [result]
            allocated = {id(each) for each in tensors_in(outputs)}
            if not returned or not all(id(each) in allocated for each in returned):
                remedy = "write into those, and return None"
                self._refuse(result, "its operator returns the outputs", remedy)
            return None
        if not types:
            if result is not None:
                self._refuse(result, "the schema has no result", _AGREE)
            return None
        if len(types) > 1:
            if not self._has_items(result) or len(result) != len(types):
                self._refuse(result, f"the schema has {len(types)} results", _AGREE)
            result = tuple(result)
        for kind, item in zip(types, self.signature.as_tuple(result), strict=True):
            is_tensor = item is None or isinstance(item, torch.Tensor)
            if kind.base == "Tensor" and not kind.is_list and not is_tensor:
                self._refuse(item, "the schema has a Tensor there", _AGREE)
        return result

    def _refuse(self, result: object, rule: str, remedy: str) -> NoReturn:
        raise ResultError(
            f"the kernel of {self.signature.name} returned {_spell(result)}, but {rule}; {remedy}"
        )

    def refuse_alias(self) -> NoReturn:
        raise RuntimeError(
            f"a result of {self.signature.name} may not alias an argument or another result, "
            "but it shares memory with one; return a clone()"
        )
