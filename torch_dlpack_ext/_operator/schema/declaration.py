"""What the user has declared of a kernel, and the operator's schema that follows from it."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from .. import torch_internals
from .outputs import Like, Outputs
from .schema_text import parameter_texts, parse_schema
from .shapes import Shapes, read_shapes
from .signature import Parameter, Signature

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


def infer(function: Callable[..., Any], mutates_args: Any, tags: Any) -> tuple[str, dict[str, Any]]:
    """The function's schema, and its own defaults."""
    schema = torch_internals.infer_schema(function, mutates_args, tags)
    parameters = inspect.signature(function).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    for name, value in defaults.items():
        if isinstance(value, str):  # torch puts it between quotes as it is
            schema = schema.replace(f' {name}="{value}"', f' {name}="{value.translate(_ESCAPES)}"')
    return schema, defaults


def _spell_arguments(texts: list[tuple[bool, str]]) -> str:
    """From each parameter's text, with whether it is keyword-only."""
    keywords = [text for by_keyword, text in texts if by_keyword]
    positional = [text for by_keyword, text in texts if not by_keyword]
    return f"({', '.join([*positional, '*', *keywords] if keywords else positional)})"


def _texts_of(signature: Signature, schema: str) -> list[tuple[Parameter, str]]:
    return [*zip(signature.parameters, parameter_texts(schema), strict=True)]


@dataclasses.dataclass(frozen=True)
class Declaration:
    kernel: Signature
    """The kernel's own, with the outputs as arguments."""
    signature: Signature
    """The operator's, which returns them."""
    schema: str
    outputs: Outputs
    shapes: Shapes | None

    @classmethod
    def read(
        cls,
        name: str,
        schema: str,
        defaults: Mapping[str, Any],
        outputs: Mapping[str, Like],
        shapes: Mapping[str, str] | None = None,
        non_differentiable: Collection[str] = (),
    ) -> Declaration:
        def parse(text: str) -> Signature:
            return Signature(name, parse_schema(text), defaults, non_differentiable)

        kernel = signature = parse(schema)
        if outputs:
            if kernel.results:
                raise ValueError(
                    f"{schema} returns a result; with `outputs`, make the kernel return None"
                )
            texts = _texts_of(kernel, schema)
            kept = [
                (each.is_keyword_only, text) for each, text in texts if each.name not in outputs
            ]
            schema = f"{_spell_arguments(kept)} -> ({', '.join(['Tensor'] * len(outputs))})"
            signature = parse(schema)
        buffers = [
            signature.parameters[at].name
            for at in signature.mutated
            if at not in signature.returned.values()
        ]
        for wanted in non_differentiable:
            if wanted not in buffers:
                raise ValueError(
                    f"`non_differentiable` has {wanted!r}, but takes only arguments that {name} "
                    f"mutates and does not return, which are {buffers}; for a result, call "
                    "ctx.mark_non_differentiable in setup_context"
                )
        declared = read_shapes(shapes, signature, [*outputs]) if shapes else None
        allocated = Outputs(kernel, signature, outputs, declared)
        return cls(kernel, signature, schema, allocated, declared)

    def schema_with_buffers(self, *, returns_them: bool) -> str:
        """The operator's arguments, then its outputs as keywords: optional if it returns them."""
        types = [f"Tensor(buffer{at}!)" for at in range(len(self.outputs.given))]
        texts = [
            (each.is_keyword_only, text) for each, text in _texts_of(self.signature, self.schema)
        ]
        for kind, name in zip(types, self.outputs.given, strict=True):
            texts.append((True, f"{kind}? {name}=None" if returns_them else f"{kind} {name}"))
        return f"{_spell_arguments(texts)} -> ({', '.join(types if returns_them else ())})"
