"""The load_operators function."""

from __future__ import annotations

import collections
import hashlib
import inspect
import keyword
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from . import self_test
from .custom_op import custom_op
from .defining import registry
from .defining.level import Level
from .defining.operator import CustomOp
from .kernels import typed
from .routes.attach import has_overload
from .schema.stored import Stored, read_declarations
from .torch_internals import names

# Torch cannot take a definition back, so each is first tried under this name.
_TRIAL = "_torch_dlpack_ext::trial"


# The digest that each file had when we opened it, by its path with links and without.
_digests: dict[str, bytes] = {}


def _digest_of(path: str) -> bytes:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.digest()


def _open(path: str) -> Any:
    if not os.path.isfile(path):
        raise FileNotFoundError(f"there is no file {path}; give a shared library's path")
    try:
        import tvm_ffi
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{path} needs tvm-ffi; install apache-tvm-ffi") from error
    digest, paths = _digest_of(path), (path, os.path.realpath(path))
    # Linux also tells of a file that tvm-ffi has loaded for someone else.
    maps = Path("/proc/self/maps").read_bytes() if sys.platform == "linux" else b""
    unknown = b"" if os.fsencode(f" {paths[1]} (deleted)\n") in maps else digest
    if any(_digests.get(each, _digests.get(paths[1], unknown)) != digest for each in paths):
        raise ValueError(
            f"{path} has changed since this process loaded it, and the system would go on running "
            "the old code; build it under a new file name, or start a new process"
        )
    try:
        module = tvm_ffi.load_module(path)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise OSError(f"{path} cannot be loaded ({cause}); build it for this machine") from error
    _digests.update(dict.fromkeys(paths, digest))
    return module


def _kernels_in(module: Any) -> list[tuple[Stored, Callable[..., Any]]]:
    if isinstance(module, types.ModuleType):
        functions = dict.fromkeys(filter(typed.is_typed, vars(module).values()))
        return [(typed.declaration_of(each), each) for each in functions]
    tvm_ffi = sys.modules.get("tvm_ffi")
    if tvm_ffi is None or not isinstance(module, tvm_ffi.Module):
        raise TypeError(
            f"load_operators() got a {type(module).__name__}; give the path of a shared library, "
            "a tvm_ffi.Module, or a nanobind module of typed kernels"
        )
    if not module.implements_function("dlx_declarations"):
        return []
    declared = read_declarations(module["dlx_declarations"]())
    for each in declared:
        if not module.implements_function(each.name):
            raise ValueError(
                f"the module declares {each.name}, but has no function of that name; "
                "export one with TVM_FFI_DLL_EXPORT_TYPED_FUNC"
            )
    return [(each, module[each.name]) for each in declared]


def _define(name: str, stored: Stored, function: Callable[..., Any]) -> CustomOp:
    if typed.is_typed(function):
        return custom_op(name, function)
    # tvm-ffi has no BufferError.
    kernel = typed.TypedKernel(stored, layout_error=ValueError) if stored.typed else None
    stored = kernel.with_outputs() if kernel else stored
    operator = custom_op(
        name,
        function,
        schema=stored.schema,
        outputs=stored.outputs,
        shapes=stored.shapes,
        non_differentiable=stored.non_differentiable,
    )
    if kernel and kernel.has_fake:
        operator.register_fake(kernel.fake)
    return operator


def _is_taken(name: str) -> bool:
    """Whether an operator has the name, and is not one that custom_op replaces."""
    is_known = has_overload(name) and self_test.verdict().level >= Level.OWN_KERNELS
    return is_known and name not in names().definitions


def _check_name(name: str) -> None:
    """A compiled graph writes each part after a dot, and torch.ops finds its own members first."""
    namespace, _, own = name.partition("::")
    for owner, part in ((torch.ops, namespace), (getattr(torch.ops, namespace), own)):
        member = inspect.getattr_static(owner, part, torch.ops)
        is_torchs = type(member).__module__ == type(torch.ops).__module__
        if keyword.iskeyword(part) or not is_torchs:
            raise ValueError(f"Python or torch.ops reserves the name {part!r}; choose another")
    torch.parse_schema(f"{name}() -> ()")


def _check(name: str, stored: Stored, function: Callable[..., Any]) -> None:
    try:
        if not (stored.name.isidentifier() and stored.name.isascii()):
            raise ValueError("the declarations are damaged at its name; rebuild the module")
        _check_name(name)
        if _is_taken(name):
            raise ValueError(
                "it is already defined, from C++ or through torch.library.Library; "
                "load the module once, or under another namespace"
            )
        _define(_TRIAL, stored, function)
    except Exception as error:  # torch refuses a schema with many types of error
        cause = " ".join(str(error).replace(_TRIAL, name).split())
        raise ValueError(f"cannot define {name}: {cause}") from error


def _refuse_to_replace(name: str, source: object) -> None:
    earlier = getattr(registry.defined.get(name), "_source", None)
    if earlier not in (None, source):
        raise ValueError(
            f"{name} has been loaded from {earlier}, whose callers would get this module's kernel; "
            "load it under another namespace, or pass replace=True"
        )


def load_operators(
    namespace: str, module: Any, /, *, replace: bool = False
) -> types.SimpleNamespace:
    """Define each operator that a compiled module declares, as `namespace::name`.

    `module` is the path of a shared library, a `tvm_ffi.Module`, or a nanobind module of typed
    kernels. The result has an attribute for each operator, which is what custom_op returns:
    `load_operators("my", path).rmsnorm.register_autograd(...)` adds a gradient.

    The same file or module object may be loaded again. To take over a name that another module
    has defined, pass `replace=True`; all callers of the old operator then get the new kernel.

    Raises ValueError where the module declares nothing, where its declarations are damaged or
    newer than this release, where one of them cannot be defined, or where the file has changed
    since this process loaded it. No operator is then defined.
    """
    if not isinstance(namespace, str):
        raise TypeError(f"the namespace is {namespace!r}; give a name such as 'my_kernels'")
    if not (namespace.isidentifier() and namespace.isascii()):
        raise ValueError(f"the namespace is {namespace!r}; give a name such as 'my_kernels'")
    source = module
    if isinstance(module, str | bytes | os.PathLike):
        # With a bare file name, the system would search its own folders instead of the current one.
        path = os.path.abspath(os.fsdecode(module))
        source, module = os.path.realpath(path), _open(path)
    kernels = _kernels_in(module)
    if not kernels:
        raise ValueError(
            "the module declares no operator; "
            "use DLX_DECLARE_OPERATOR, DLX_EXPORT_KERNEL or dlx::def in its source"
        )
    name, count = collections.Counter(each.name for each, _ in kernels).most_common(1)[0]
    if count > 1:
        raise ValueError(f"the module declares {name} {count} times; keep one declaration")
    for stored, function in kernels:
        if not replace:
            _refuse_to_replace(f"{namespace}::{stored.name}", source)
        _check(f"{namespace}::{stored.name}", stored, function)
    operators = {each.name: _define(f"{namespace}::{each.name}", each, it) for each, it in kernels}
    for operator in operators.values():
        operator._note_origin(registry.defining_module(sys._getframe(1)), source)
    return types.SimpleNamespace(**operators)
