"""The arguments of a kernel that its operator allocates and returns."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from _torch_dlpack_ext.errors import OutOfMemoryError

from .shape_text import Axis
from .shapes import Shapes
from .signature import TENSOR, Signature, tensors_in

Like = str | torch.dtype | Callable[..., Any]
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
# Only some allocators have an exception type for it. As in csrc/table/torch/errors.cpp.
_NO_ROOM = re.compile("can't allocate memory|not enough memory|out of memory")


class Layout(NamedTuple):
    """That of a contiguous tensor."""

    shape: Sequence[Any]
    dtype: torch.dtype
    device: torch.device

    def allocate(self) -> torch.Tensor:
        try:
            return torch.empty(size=self.shape, dtype=self.dtype, device=self.device)
        except RuntimeError as error:
            if _NO_ROOM.search(str(error)):
                raise OutOfMemoryError(*error.args) from error
            raise


def _is_shape(value: object) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(size, int | torch.SymInt) for size in value
    )


@dataclasses.dataclass(frozen=True)
class Output:
    """It has one of `like`, `dtype`, `dtype_from` and `describe`."""

    name: str
    position: int
    """Among the kernel's arguments."""
    shape: tuple[Axis, ...] | None
    like: int | None = None
    """Among the operator's parameters."""
    dtype: torch.dtype | None = None
    dtype_from: int | None = None
    """The operator's parameter that gives the dtype."""
    describe: Callable[..., Any] | None = None

    def make(self, described: Any, first: torch.Tensor | None) -> torch.Tensor:
        return self.layout_of(described, first).allocate()

    def layout_of(self, described: Any, first: torch.Tensor | None) -> Layout:
        """From what `describe` may return, and the operator's first tensor."""
        if isinstance(described, torch.Tensor):
            return Layout(described.shape, described.dtype, described.device)
        shape, dtype = described, None
        is_pair = isinstance(described, list | tuple) and len(described) == 2
        if is_pair and isinstance(described[1], torch.dtype):
            shape, dtype = described
        if first is None and self.describe is None:
            raise TypeError(f"no tensor gives the output {self.name!r} a device; pass one")
        if not _is_shape(shape) or first is None:
            raise TypeError(
                f"the function for the output {self.name!r} returned {described!r}; return a "
                "tensor or, where the operator has a tensor argument, a shape or (shape, dtype)"
            )
        return Layout(shape, dtype or first.dtype, first.device)


def _find_tensor(signature: Signature, wanted: str, role: str) -> int:
    tensors = {p.name: at for at, p in enumerate(signature.parameters) if p.type == TENSOR}
    if wanted not in tensors:
        raise ValueError(
            f"`outputs` gives {wanted!r} as {role}, which must be a Tensor argument; "
            f"name one of {list(tensors)}"
        )
    return tensors[wanted]


class Outputs:
    def __init__(
        self,
        kernel: Signature,
        signature: Signature,
        given: Mapping[str, Like],
        shapes: Shapes | None,
    ) -> None:
        self._signature, self._shapes = signature, shapes
        self.given = dict(given)
        declared = {each.name: each.axes for each in shapes.outputs} if shapes else {}
        self.each = tuple(
            self._read(Output(name, _find_tensor(kernel, name, "an output"), declared.get(name)))
            for name in given
        )

    def _read(self, output: Output) -> Output:
        name, like = output.name, self.given[output.name]
        kinds = {each.name: each.type for each in self._signature.parameters}
        if isinstance(like, str) and like in kinds and kinds[like].is_one("ScalarType"):
            if output.shape is None:
                raise ValueError(
                    f"`outputs` gives {name!r} only a dtype, {like!r}; give its shape in `shapes`"
                )
            return dataclasses.replace(output, dtype_from=[*kinds].index(like))
        if isinstance(like, str):
            return dataclasses.replace(output, like=_find_tensor(self._signature, like, "a model"))
        if isinstance(like, torch.dtype):
            if output.shape is None:
                raise ValueError(
                    f"`outputs` gives {name!r} only the dtype {like}; give its shape in `shapes`"
                )
            if like in _QUANTIZED:
                raise ValueError(f"`outputs` gives {name!r} the quantized {like}; use an integer")
            return dataclasses.replace(output, dtype=like)
        if not callable(like):
            raise TypeError(
                f"`outputs` says that {name!r} is like {like!r}; "
                "give an argument's name, a dtype, or a function of the arguments"
            )
        if output.shape is not None:
            raise ValueError(
                f"{name!r} has a shape in `shapes` and a function in `outputs`; "
                "drop the shape, or give `outputs` an argument's name or a dtype"
            )
        return dataclasses.replace(output, describe=like)

    def layouts(self, values: Sequence[Any]) -> list[Layout]:
        """First holds the operator's arguments against the declared shapes."""
        shapes = self._shapes.of_outputs(values) if self._shapes else {}
        return [self._layout_of(each, shapes.get(each.name), values) for each in self.each]

    def allocate(self, values: Sequence[Any]) -> list[torch.Tensor]:
        return [*map(Layout.allocate, self.layouts(values))]

    def _layout_of(self, output: Output, shape: Any, values: Sequence[Any]) -> Layout:
        if output.like is not None:
            like = values[output.like]
            if like is None:
                raise TypeError(
                    f"{self._signature.name}(): {self.given[output.name]} is None, but is not "
                    "optional; pass a value"
                )
            return Layout(like.shape if shape is None else shape, like.dtype, like.device)
        first = next(iter(tensors_in(*values)), None)
        if output.describe:
            args, kwargs = self._signature.split(values)
            return output.layout_of(output.describe(*args, **kwargs), first)
        dtype = output.dtype if output.dtype_from is None else values[output.dtype_from]
        if dtype in _QUANTIZED:
            raise ValueError(f"the output {output.name!r} cannot be {dtype}; use an integer dtype")
        return output.layout_of(shape if dtype is None else (shape, dtype), first)

    def fake(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._signature.as_result(self.allocate(self._signature.bind(args, kwargs)))

    def fake_around(self, check: Callable[..., Any]) -> Callable[..., Any]:
        """A fake that also runs `check`, which takes the kernel's arguments by name."""
        names = [*(each.name for each in self._signature.parameters), *self.given]

        def fake(*args: Any, **kwargs: Any) -> Any:
            values = self._signature.bind(args, kwargs)
            allocated = self.allocate(values)
            check(**dict(zip(names, (*values, *allocated), strict=True)))
            return self._signature.as_result(allocated)

        return fake
