"""The wrappers that kernel compilers hand to their users. Nothing here imports a compiler."""

import inspect
import sys
from typing import Any

from ..schema.signature import Signature

# All that the __call__ of CuTe DSL's wrappers refers to. One that names more may do more.
_CUTE_NAMES = frozenset(
    {
        "DSLRuntimeError",
        "Function",
        "__call__",
        "__chandle__",
        "_kwargs_wrapper",
        "args_require_tvm_ffi_conversion",
        "convert_python_pointer_args_for_tvm_ffi",
        "execution_args",
        "tvm_ffi",
    }
)
# The types of argument that such a wrapper hands on as they are.
_PLAIN_TYPES = frozenset({"Tensor", "int", "SymInt", "float", "bool", "str", "ScalarType"})

# By the package of the wrapper's class, or of what a launcher returns.
_RECIPES = {
    "tvm": "of a TVM Executable, give executable['main']",
    "tilelang": "of a TileLang kernel without out_idx, give "
    "kernel.adapter.get_exportable_executable().jit().main",
    "triton": "for Triton, give a function that launches kernel[grid](...) and returns None",
    "cutlass": "compile a CuTe DSL function with --enable-tvm-ffi and without an event argument, "
    "and put all of its arguments in the schema, in their order",
}


def _offers_an_object(kernel: object) -> bool:
    return hasattr(type(kernel), "__tvm_ffi_object__")


def is_kernel(kernel: object) -> bool:
    return callable(kernel) or _offers_an_object(kernel)


def recipe_for(*objects: object) -> str | None:
    """What to give custom_op instead, where one of them comes from a compiler."""
    for each in objects:
        if recipe := _RECIPES.get(str(type(each).__module__).partition(".")[0]):
            return f"{recipe} (see Compilers' kernels in the manual)"
        if _offers_an_object(each):
            return "if its __call__ adds nothing, give kernel.__tvm_ffi_object__()"
    return None


def is_unlaunched(kernel: object) -> bool:
    """Whether it is a Triton kernel that still needs its grid."""
    jit = sys.modules.get("triton.runtime.jit")
    return jit is not None and isinstance(kernel, jit.KernelInterface)


def _cute_adds_nothing(kernel: Any, signature: Signature) -> bool:
    call = type(kernel).__call__
    if not inspect.isfunction(call) or not str(call.__module__).startswith("cutlass."):
        return False
    arguments = getattr(kernel, "execution_args", None)
    if (
        not _CUTE_NAMES.issuperset(call.__code__.co_names)
        or getattr(arguments, "args_require_tvm_ffi_conversion", True)
        or any(each.type.base not in _PLAIN_TYPES for each in signature.parameters)
    ):
        return False
    if not _offers_an_object(kernel):
        return bool(kernel.__chandle__())
    # This one fills in defaults, and puts keywords in their places.
    binder = getattr(kernel, "_kwargs_wrapper", None)
    if binder is None:
        return False
    names = [*inspect.signature(binder).parameters]
    keywords = tuple(names[signature.positional :])
    return len(names) == len(signature.parameters) and keywords == signature.keywords


def adds_nothing(kernel: Any, signature: Signature) -> bool:
    """Whether its call, with the signature's arguments, is just that of a tvm-ffi function."""
    tvm_ffi = sys.modules.get("tvm_ffi")
    if tvm_ffi is None:
        return False
    if not callable(kernel) or type(kernel).__call__ is tvm_ffi.core.Function.__call__:
        return True
    return _cute_adds_nothing(kernel, signature)


def unwrapped(kernel: Any, signature: Signature) -> Any:
    """The tvm-ffi function behind `__tvm_ffi_object__` where nothing is lost, else the kernel."""
    if not _offers_an_object(kernel):
        return kernel
    if not callable(kernel) or adds_nothing(kernel, signature):
        inner = kernel.__tvm_ffi_object__()
        if callable(inner):
            return inner
    if not callable(kernel):
        raise TypeError(f"{kernel!r} stands for no tvm-ffi function; give a function")
    return kernel
