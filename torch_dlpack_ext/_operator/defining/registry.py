"""Our operators by their names, for a second definition and for pickle."""

import importlib
from types import FrameType
from typing import Any

defined: dict[str, Any] = {}


def defining_module(frame: FrameType) -> str:
    """The module whose import runs this frame, or else the frame's own."""
    outer: FrameType | None = frame
    while outer is not None and outer.f_code.co_name != "<module>":
        outer = outer.f_back
    # A script or a notebook's cell has no module that could be imported.
    names = outer.f_globals if outer else {}
    is_imported = names.get("__spec__") is not None and names["__name__"] != "__main__"
    return str((names if is_imported else frame.f_globals).get("__name__", "__main__"))


def _unpickle_operator(name: str, module: str) -> Any:
    """Users' pickles call this as torch_dlpack_ext._unpickle_operator, so it can never change."""
    cause = None
    if name not in defined and module != "__main__":
        try:
            importlib.import_module(module)
        except ImportError as error:
            cause = error
    if name in defined:
        return defined[name]
    remedy = f"import {module}, and run its code that defines the operator, before loading this"
    if module == "__main__":
        remedy = "it came from a main script, so move its definition to a module and import that"
    raise ImportError(f"the operator {name} is not defined in this process; {remedy}") from cause


_unpickle_operator.__module__ = "torch_dlpack_ext"
