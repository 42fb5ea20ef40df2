"""The Python kernels that torch registers for its custom_op, and whether we know what they do.

Each function returns None for any other kernel, and for one that this torch has changed.
"""

from typing import Any

from _torch_dlpack_ext import known_code

from .torch_internals import BACKWARD_KEY, SETUP_KEY, Function

# For each function that we skip: the digest of each form of it, with the first torch that has that.
KNOWN = {
    "OpOverload.__call__": {0x2AC1B6CB: "2.4", 0xB0845A84: "2.14"},
    "OpOverloadPacket.__call__": {0x8A2A06A2: "2.4"},
    "backend_impl": {
        0x5FCE8855: "2.4",
        0x73512470: "2.6",
        0x123727D3: "2.8",
        0x1C8C0A50: "2.10",
        0xD99BC5FD: "2.13",
    },
    "wrapped_fn": {0x09385948: "2.5"},
    "adinplaceorview_impl": {
        0xAF22BC53: "2.4",
        0x5414DAEC: "2.5",
        0x558F712B: "2.6",
        0x428B0AC3: "2.10",
        0xDCC0BFFD: "2.13",
        0x76A8DA73: "2.14",
    },
    "make_autograd_impl": {
        0x5925D0E2: "2.4",
        0x738E66EB: "2.5",
        0x8D7FE364: "2.7",
        0x228B5D32: "2.8",
        0x9E2F68D9: "2.13",
        0x7CFA22B6: "2.14",
    },
}
changed_functions: set[str] = set()  # those that we have met, and now call in place of skipping


def is_unchanged(name: str, function: object) -> bool:
    if not (is_known := known_code.is_known(function, KNOWN[name])):
        changed_functions.add(name)
    return is_known


def _cells_of(function: Any, module: str, name: str) -> dict[str, Any] | None:
    code, where = getattr(function, "__code__", None), getattr(function, "__globals__", {})
    if code is None or (where.get("__name__"), code.co_name) != (module, name):
        return None
    return dict(zip(code.co_freevars, function.__closure__ or (), strict=True))


def _captured(function: Any, module: str, name: str, *variables: str) -> tuple[Any, ...] | None:
    cells = _cells_of(function, module, name) or {}
    if not all(variable in cells for variable in variables):
        return None
    return tuple(cells[variable].cell_contents for variable in variables)


def definition_behind(kernel: Function) -> tuple[Any, ...] | None:
    """The custom_op and the device type whose function this backend kernel calls."""
    found = _captured(kernel, "torch._library.custom_ops", "backend_impl", "self", "device_type")
    return found if found and is_unchanged("backend_impl", kernel) else None


def function_cell(kernel: Function) -> Any:
    """The cell with the user's function, in a wrapper that hides that function from Dynamo."""
    if _cells_of(kernel, "torch._compile", "inner") is None:
        return None
    wrapped = getattr(kernel, "__wrapped__", None)
    cells = _cells_of(wrapped, "torch._library.custom_ops", "wrapped_fn")
    if cells is not None:
        return cells.get("fn") if is_unchanged("wrapped_fn", wrapped) else None
    return (_cells_of(wrapped, "torch.library", "func_no_dynamo") or {}).get("func")


def is_version_kernel(kernel: Function) -> bool:
    name = "adinplaceorview_impl"
    is_torchs = _cells_of(kernel, "torch._library.custom_ops", name) is not None
    return is_torchs and is_unchanged(name, kernel)


def formula_behind(kernel: Function) -> dict[str, Any] | None:
    """The fields of the object that holds this autograd kernel's formula."""
    found = _captured(kernel, "torch._library.autograd", "autograd_impl", "Generated")
    maker = "make_autograd_impl"  # the kernel's helpers are defined in it
    if found is None or not is_unchanged(maker, kernel.__globals__.get(maker)):
        return None
    backward = found[0].backward
    # An operator with lists has a wrapper around the Function's methods.
    wrapper = _captured(backward, "torch._library.autograd", "new_backward", "orig_backward")
    holder = _captured(
        wrapper[0] if wrapper else backward, "torch._library.autograd", "backward", "info"
    )
    return vars(holder[0]) if holder and {BACKWARD_KEY, SETUP_KEY} <= set(vars(holder[0])) else None
