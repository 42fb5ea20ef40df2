"""A typed kernel of the C++ kit as an operator: its declaration gives the schema and the fake."""

import dataclasses
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..schema.named_sizes import spell_sizes
from ..schema.schema_text import parse_schema
from ..schema.shape_text import parse_shape
from ..schema.shapes import Operand, Shapes
from ..schema.signature import Signature
from ..schema.stored import Stored, TypedParameter, dtype_named, read_declarations
from .typed_layout import layout_problem


def is_typed(function: object) -> bool:
    """Whether any release of the kit has bound it with nanobind."""
    overloads = getattr(function, "__nb_signature__", ())
    return any("typing.Annotated[typing.Any, " in text for text, *_ in overloads)


def declaration_of(function: Any) -> Stored:
    """Of a function for which is_typed() holds."""
    # See declared_functions() in dlx/nanobind.h.
    text = getattr(sys, "_dlx_declarations", {}).get(function)
    if len(function.__nb_signature__) > 1:
        problem = "it has several overloads; join them with dlx::variants()"
    elif text is None:
        problem = "it was built with a kit older than 0.4; rebuild its module, or give `schema`"
    elif isinstance(text, str):
        return read_declarations(text)[0]
    else:
        problem = str(text)
    raise ValueError(f"{function.__name__} cannot be an operator as it is: {problem}")


def _shape_text(parameter: TypedParameter) -> str:
    """In the notation of `shapes`, where leading axes need a name."""
    return re.sub(r"^\*", "*leading", parameter.shape)


class TypedKernel:
    def __init__(self, stored: Stored, layout_error: type[Exception] = BufferError) -> None:
        """`layout_error` is what the kernel raises for strides that it does not take."""
        self._stored, self._name, self._layout_error = stored, stored.name, layout_error
        self.schema = stored.schema
        try:
            self._signature = Signature(self._name, parse_schema(self.schema), {})
        except RuntimeError:
            raise ValueError(
                f"torch cannot read the schema of {self._name}, which is {self.schema}; "
                "change a name or a default that is not valid in Python"
            ) from None
        parameters = self._signature.parameters
        self._places = {each.name: at for at, each in enumerate(parameters)}
        self._inputs = [each for each in stored.typed if each.role in ("in", "inout")]
        self._outputs = [each for each in stored.typed if each.role == "out"]
        names: dict[str, int] = {}
        operands, results = [], []
        for each in stored.typed:
            axes, at = parse_shape(_shape_text(each), names), self._places.get(each.name)
            if each.role == "out":
                results.append(Operand(each.name, axes))
            elif at is None:
                raise ValueError(f"the schema of {self._name} lacks {each.name}; rebuild it")
            else:
                is_optional = parameters[at].type.may_be_none
                operands.append(Operand(each.name, axes, at, each.role == "size", is_optional))
        self._shapes = Shapes(self._name, operands, results, names)
        self.mutated = tuple(each.name for each in self._inputs if each.role == "inout")
        # A number that the kernel returns is not known without running it.
        self.has_fake = bool(self._outputs) or not self._signature.results

    def with_outputs(self) -> Stored:
        """For a tvm-ffi function, which also takes its results as its first arguments.

        The operator then allocates those itself, which is faster and gives it `out=`. Where
        `outputs` cannot say a result's dtype, the declaration stays as it is.
        """
        outputs = {each.name: like for each in self._outputs if (like := self._like(each))}
        if not outputs or len(outputs) != len(self._outputs) or outputs.keys() & self._places:
            return self._stored
        # In `shapes`, a size has the name of its argument, and no other name may be an argument's.
        letters = {name: f"{name}_size" for name in self._places}
        letters |= {each.shape: each.name for each in self._stored.typed if each.role == "size"}
        shapes = {
            each.name: re.sub("[A-Za-z]+", lambda it: letters.get(it[0], it[0]), _shape_text(each))
            for each in self._stored.typed
            if each.role != "size"
        }
        first = "".join(f"Tensor(out{at}!) {name}, " for at, name in enumerate(outputs))
        schema = f"({first}{self.schema[1:].rpartition('->')[0]}-> ()"
        return dataclasses.replace(self._stored, schema=schema, outputs=outputs, shapes=shapes)

    def _like(self, output: TypedParameter) -> str | torch.dtype | None:
        for each in self._inputs:
            is_optional = self._signature.parameters[self._places[each.name]].type.may_be_none
            if each.dtypes == output.dtypes and not is_optional:
                return each.name
        return dtype_named(output.dtypes[0]) if len(set(output.dtypes)) == 1 else None

    def fake(self, /, *args: Any, **kwargs: Any) -> Any:
        """Refuses the dtypes, sizes, strides and mixed devices that the kernel would."""
        values = self._signature.bind(args, kwargs)
        given = ((each, values[self._places[each.name]]) for each in self._inputs)
        tensors = {each: tensor for each, tensor in given if tensor is not None}
        variant, sizes = self._choose_variant(tensors), self._shapes.match(values)
        device, *others = {tensor.device for tensor in tensors.values()}
        if others:
            places = ", ".join(f"{each.name} is on {t.device}" for each, t in tensors.items())
            raise ValueError(f"{self._name}(): {places}; move them to one device")
        for each, tensor in tensors.items():
            self._check_layout(each, tensor)
        shapes = [sizes.shape_of(each.axes, each.name) for each in self._shapes.outputs]
        return self._signature.as_result(
            [
                torch.empty(shape, dtype=dtype_named(output.dtypes[variant]), device=device)
                for shape, output in zip(shapes, self._outputs, strict=True)
            ]
        )

    def _choose_variant(self, tensors: dict[TypedParameter, torch.Tensor]) -> int:
        variants = list(range(len(self._inputs[0].dtypes)))
        for each, tensor in tensors.items():
            variants = [at for at in variants if dtype_named(each.dtypes[at]) == tensor.dtype]
            if not variants:
                raise TypeError(
                    f"{self._name}(): {each.name} has dtype {tensor.dtype}, which does not fit "
                    f"{'|'.join(dict.fromkeys(each.dtypes))} and the other arguments; convert it"
                )
        return variants[0]

    def _check_layout(self, declared: TypedParameter, tensor: torch.Tensor) -> None:
        axes = declared.shape.split()
        merged = tensor.ndim - len(axes) + 1 if axes[:1] == ["*"] else 0
        if problem := layout_problem(tensor, declared.strides, declared.role == "inout", merged):
            raise self._layout_error(
                f"{self._name}(): {declared.name} has shape {spell_sizes(tensor.shape)} and "
                f"strides {spell_sizes(tensor.stride())}, {problem}; pass a contiguous copy"
            )


def without_a_table(function: Callable[..., Any]) -> Callable[..., Any]:
    """Torch before 2.10 has only __dlpack__, which refuses a tensor that requires grad."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return function(*(a.detach() if isinstance(a, torch.Tensor) else a for a in args), **kwargs)

    return kernel
