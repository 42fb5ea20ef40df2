"""The releases of Triton whose launch we know, and our methods for them."""

from __future__ import annotations

import functools
import inspect
import sys
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from _torch_dlpack_ext import library

from .._operator.native import native
from .plan import Planner, describe_kernel

# The digest of the source text of all that we do in Triton's place. Read it before adding one.
KNOWN = {
    0x269B0ADD: "3.5",
    0x42FF9E2D: "3.6",
    0xD3A62AA8: "3.7",
    0xFA24AF50: "3.8",
    0xB35AA75F: "3.9",
}
_JIT, _COMPILED = "runtime.jit.", "compiler.compiler.CompiledKernel."
_REPLACED = (
    f"{_JIT}KernelInterface.__getitem__",
    f"{_JIT}JITFunction.run",
    "runtime.autotuner.Autotuner.run",
)
# A program may replace these later, so each launch looks at them.
_SKIPPED = (
    f"{_JIT}compute_cache_key",
    f"{_COMPILED}run",
    f"{_COMPILED}launch_metadata",
    "backends.nvidia.driver.CudaLauncher.__call__",
)
_IMITATED = (
    f"{_JIT}create_function_from_signature",
    f"{_JIT}JITCallable.cache_key",
    "runtime.autotuner.Config.all_kwargs",
    "knobs.HookChain.__call__",
    "language.core.constexpr.__ne__",
    "language.core.dtype.__eq__",
)


class Launches(NamedTuple):
    methods: list[tuple[type, str, Any, Any]]
    """The class and the name of each, Triton's function and ours."""
    find_obstacle: Callable[..., str | None]
    """Takes the arguments of JITFunction.run, and says why that launch would be Triton's."""


def _locate(path: str) -> tuple[Any, str]:
    """By sys.modules, since `triton.runtime.jit` is also the name of a function."""
    *owner, name = path.split(".")
    if (module := sys.modules.get(".".join(["triton", *owner]))) is not None:
        return module, name
    return getattr(*_locate(".".join(owner))), name


def digest() -> int:
    functions = (getattr(*_locate(path)) for path in (*_REPLACED, *_SKIPPED, *_IMITATED))
    # By its code, since a function's own source would be that of the one that it wraps.
    sources = (inspect.getsource(getattr(each, "fget", each).__code__) for each in functions)
    return zlib.crc32("".join(sources).encode())


def _call_in_python(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return self.kernel.run(*args, grid=self.grid, warmup=False, **kwargs)


def obstacle_here() -> str | None:
    """Why no release of Triton could be served."""
    if torch.version.cuda is None or torch.version.hip:
        return "this build of torch has no CUDA"
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return "this Python runs without a GIL"
    return None if native() else "it needs the operators' part of our library; see status()"


@functools.cache
def launches() -> Launches | str:
    """Call it once the program has imported Triton. A text says why that is left alone."""
    import triton  # waits, if another thread is still importing it

    try:
        is_known = digest() in KNOWN
    except (AttributeError, OSError, TypeError, ValueError):
        is_known = False
    if not is_known:
        return (
            f"we know the launch of Triton 3.5 to 3.9, and this one's ({triton.__version__}) "
            "differs: it is another release or a fork, or a library has replaced a function"
        )
    from triton.tools.tensor_descriptor import TensorDescriptor

    paths = [f"{_JIT}JITFunction", "runtime.autotuner.Config", "knobs.HookChain"]
    paths += ["language.constexpr", "language.dtype"]
    classes = (*(getattr(*_locate(path)) for path in paths), TensorDescriptor)
    planner = Planner([*map(_locate, _SKIPPED), (triton.knobs, "runtime")])
    helpers = getattr(*_locate(f"{_JIT}mangle_type")), describe_kernel, planner
    places = [*map(_locate, _REPLACED)]
    theirs = [getattr(*place) for place in places]
    *ours, find_obstacle = library.obtain().triton((*classes, *helpers), _call_in_python, *theirs)
    methods = [
        (*place, old, functools.update_wrapper(new, old))
        for place, old, new in zip(places, theirs, ours, strict=True)
    ]
    return Launches(methods, find_obstacle)
