"""Writing to a view under torch.compile.

Torch misplaces some views that an operator mutates: it counts the offset of their base twice, or
mixes up two symbolic offsets. So the graph gets a helper operator that mutates the bases, and that
makes the views again when it runs. Inductor then writes in place.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from _torch_dlpack_ext.fingerprint import torch_release

from .. import compiler_internals, torch_internals
from ..autograd.lists import map_kept
from ..native import hidden_from_dynamo
from ..routes.attach import find_overload
from ..schema.overlap import storages_of
from ..schema.schema_text import parameter_texts
from ..schema.signature import MOST_PARAMETERS, TENSOR, Signature, tensors_in
from . import inductor

_DTYPES = sorted({it for it in vars(torch).values() if isinstance(it, torch.dtype)}, key=str)
_ABSENT = -1  # in place of a list's length, or of a base's position
# Inductor loses a write to a copy that it has made for a layout's sake, so the helper takes any
# layout and makes such copies itself. Of the operator's tags, only these still hold for it.
_KEPT_TAGS = (
    "cudagraph_unsafe",
    "dynamic_output_shape",
    "nondeterministic_seeded",
    "pt2_compliant_tag",
)


def _take(numbers: Iterator[Any], count: int) -> list[Any]:
    return [*itertools.islice(numbers, count)]


def _describe(view: torch.Tensor, base: torch.Tensor) -> list[Any]:
    """The offset counts from the base, since Inductor does not know where an input starts."""
    view, base = map(compiler_internals.traced_value_of, (view, base))
    offset = view.storage_offset() * view.itemsize - base.storage_offset() * base.itemsize
    offset = compiler_internals.from_its_symbols(offset)
    return [_DTYPES.index(view.dtype), offset, view.ndim, *view.shape, *view.stride()]


def _view_in(base: torch.Tensor, numbers: Iterator[Any]) -> torch.Tensor:
    kind, offset, rank = _take(numbers, 3)
    dtype, shape, strides = _DTYPES[kind], _take(numbers, rank), _take(numbers, rank)
    if torch_internals.is_traced(base):
        return base.new_empty_strided(shape, strides, dtype=dtype)
    start, rest = divmod(base.storage_offset() * base.itemsize + offset, dtype.itemsize)
    if rest:
        raise RuntimeError(
            f"the compiler has moved a tensor so that its view as {dtype} is misaligned; "
            "pass a tensor that starts on a multiple of that dtype's size"
        )
    if dtype is base.dtype:
        return base.as_strided(shape, strides, start)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)


def _is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def _as_traced(numbers: Iterator[Any], value: Any) -> Any:
    """The value, or a copy where Inductor has chosen other strides than the traced ones."""
    if not _is_dense(value):
        return value
    strides = tuple(_take(numbers, value.ndim))
    if torch_internals.is_traced(value) or value.stride() == strides:
        return value
    axes = [*zip(value.shape, value.stride(), strides, strict=True)]
    # Nothing can be copied into a broadcast axis.
    if all(n < 2 or a == b for n, a, b in axes) or any(n > 1 and b == 0 for n, _, b in axes):
        return value
    return value.new_empty_strided(value.shape, strides).copy_(value)


class CompiledViews:
    """For one overload that mutates. `schema` is its text, and `library` holds what we register."""

    def __init__(self, signature: Signature, schema: str, library: Any) -> None:
        self._signature, self._overload = signature, find_overload(signature.name)
        self._others = [
            at for at in range(len(signature.parameters)) if at not in signature.mutated
        ]
        self._results = [at for at in range(len(signature.results)) if at not in signature.returned]
        has_lists = any(signature.parameters[at].type.is_list for at in signature.mutated)
        self._slots = 0 if has_lists else len(signature.mutated)
        self.helper: Any = None
        inductor.mutating[str(torch_internals.schema_of(self._overload))] = signature
        # Torch cannot compile an operator that mutates and has other results than tensors.
        if signature.returns_a_view or any(signature.results[i] != TENSOR for i in self._results):
            return
        if torch_release() < (2, 5):
            return  # it has no hook for us, and needs none, since it copies each mutated view
        if len(signature.parameters) + 2 <= MOST_PARAMETERS:
            self._define_helper(parameter_texts(schema), library)
        compiler_internals.intercept_functionalization(self._overload, self._functionalize, library)

    def _define_helper(self, texts: list[str], library: Any) -> None:
        namespace, _, own = self._signature.name.partition("::")
        name = re.sub(r"(?=\.)|$", "_on_views", own, count=1)
        # There are no more bases than mutated tensors. torch.cond takes no list, and no None.
        bases = [f"Tensor(base{at}!) written_base{at}" for at in range(self._slots)]
        parameters = [
            *(bases or ["Tensor(bases!)[] written_bases"]),
            f"SymInt[] written_views, int {inductor.ALIASES}",
            *(texts[at].partition("=")[0] for at in self._others),
        ]
        results = ", ".join(["Tensor"] * len(self._results))
        tags = [tag for tag in self._overload.tags if tag.name in _KEPT_TAGS]
        library.define(
            f"{name}({', '.join(parameters)}) -> ({results})",
            tags=[*tags, torch.Tag.flexible_layout],
        )
        library.impl(name, hidden_from_dynamo(self._run), "CompositeExplicitAutograd")
        # The operator itself, which the helper calls, has the word on gradients and tangents.
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"{namespace}::{name}", self._run, lib=library)
        self.helper = find_overload(f"{namespace}::{name}")
        schema = torch_internals.schema_of(self.helper)
        inductor.mutating[str(schema)] = Signature(self.helper.name(), schema, {})

    def _call(self, values: Sequence[Any]) -> list[Any]:
        """Returns the results that are no arguments."""
        args, kwargs = self._signature.split(values)
        results = self._signature.as_tuple(self._overload(*args, **kwargs))
        return [results[at] for at in self._results]

    def _run(self, *arguments: Any) -> Any:
        """The helper's kernel, and its fake."""
        count = self._slots or 1
        given, (views, _, *others) = tensors_in(*arguments[:count]), arguments[count:]
        numbers = iter(views)
        bases, *values = map_kept(functools.partial(_as_traced, numbers), [given, *others])

        def next_view() -> torch.Tensor | None:
            return None if (at := next(numbers)) == _ABSENT else _view_in(bases[at], numbers)

        for at in self._signature.mutated:
            length = next(numbers)
            values.insert(
                at, next_view() if length == _ABSENT else [next_view() for _ in range(length)]
            )
        results = self._call(values)
        for base, written in zip(given, bases, strict=True):
            if written is not base:
                base.copy_(written)
        return self._signature.as_result(results)

    def _call_helper(self, values: list[Any], roots: dict[int, Any]) -> Sequence[Any]:
        bases = {id(root): root for root in roots.values()}
        first, others = next(iter(bases.values())), [values[at] for at in self._others]
        written = [*bases.values(), *(first.new_empty(1) for _ in range(len(bases), self._slots))]
        tensors = [*map(compiler_internals.traced_value_of, written), *tensors_in(*others)]
        views = [stride for tensor in filter(_is_dense, tensors) for stride in tensor.stride()]
        for at in self._signature.mutated:
            is_list = isinstance(values[at], list | tuple)
            views.append(len(values[at]) if is_list else _ABSENT)
            for view in values[at] if is_list else [values[at]]:
                if view is None:
                    views.append(_ABSENT)
                else:
                    base = roots[id(view)]
                    views += [[*bases].index(id(base)), *_describe(view, base)]
        slots = written if self._slots else [written]
        result = self.helper(*slots, views, self._aliases_among(values), *others)
        return (result,) if len(self._results) == 1 else result or ()

    def _call_on_copies(self, values: list[Any], views: list[torch.Tensor]) -> Sequence[Any]:
        copies = {id(view): view.clone() for view in views}
        results = self._call(map_kept(lambda each: copies.get(id(each), each), values))
        for view in views:
            view.copy_(copies[id(view)])
        return results

    def _written(self, values: list[Any]) -> list[torch.Tensor]:
        return tensors_in(*(values[at] for at in self._signature.mutated))

    def _has_helper(self) -> bool:
        return self.helper is not None and compiler_internals.is_being_compiled()

    def _aliases_among(self, values: list[Any]) -> int:
        written = set(storages_of(self._written(values)))
        are_apart = (written.isdisjoint(storages_of(values[at])) for at in reversed(self._others))
        return sum(1 << bit for bit, is_apart in enumerate(are_apart) if not is_apart)

    def _write(self, mode: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Traces a call. An exported graph gets no helper, since a C++ program would lack it."""
        signature, values = self._signature, self._signature.bind(args, kwargs)
        written = self._written(values)
        roots = {id(each): compiler_internals.root_of(each, mode) for each in written}
        has_roots = all(root is not None for root in roots.values())
        if has_roots and self._has_helper():
            results = [*self._call_helper(values, roots)]
        else:
            views = [each for each in written if not each.is_base_tensor()]  # type: ignore[attr-defined]
            results = [*self._call_on_copies(values, views)]
        for index, at in sorted(signature.returned.items()):
            results.insert(index, values[at])
        return signature.as_result(results)

    def _functionalize(
        self, mode: Any, as_torch_does: Callable[[], Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        values = self._signature.bind(args, kwargs)
        written: list[Any] = self._written(values)
        # Only the helper can tell Inductor that an alias is the program's own.
        needs_flag = self._has_helper() and self._aliases_among(values)
        # A subclass such as DTensor first takes the call, and makes another with its inner tensors.
        if (
            any(map(torch_internals.overrides_dispatch, tensors_in(*values)))
            or not all(map(compiler_internals.is_functional, written))
            or (all(each.is_base_tensor() for each in written) and not needs_flag)
        ):
            return as_torch_does()
        with mode:
            return self._write(mode, args, kwargs)
