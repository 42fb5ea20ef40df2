"""What help() and inspect.signature() show of an operator."""

import contextlib
import inspect
from typing import Any

import torch

from ..schema.declaration import Declaration


def _signature_of(function: Any, declaration: Declaration) -> inspect.Signature:
    kind, outputs = inspect.Parameter, [*declaration.outputs.given]
    own = inspect.signature(function) if inspect.isfunction(function) else inspect.Signature()
    parameters = [
        kind(
            each.name,
            kind.KEYWORD_ONLY if each.is_keyword_only else kind.POSITIONAL_OR_KEYWORD,
            default=each.default if each.has_default else kind.empty,
            annotation=getattr(own.parameters.get(each.name), "annotation", kind.empty),
        )
        for each in declaration.signature.parameters
    ]
    if not outputs:
        return own.replace(parameters=parameters)
    optional = torch.Tensor | None
    parameters += [kind(it, kind.KEYWORD_ONLY, default=None, annotation=optional) for it in outputs]
    result = torch.Tensor if len(outputs) == 1 else tuple[(torch.Tensor,) * len(outputs)]  # type: ignore[misc]
    return inspect.Signature(parameters, return_annotation=result)


def attributes_for(function: Any, declaration: Declaration) -> dict[str, Any]:
    name = declaration.signature.name
    doc = function.__doc__ if inspect.isroutine(function) else None
    attributes: dict[str, Any] = {
        "__name__": name.rpartition("::")[2],
        "__doc__": doc or name + declaration.schema,
    }
    with contextlib.suppress(ValueError):  # a schema may use a name that Python cannot, as `from`
        attributes["__signature__"] = _signature_of(function, declaration)
    return attributes
