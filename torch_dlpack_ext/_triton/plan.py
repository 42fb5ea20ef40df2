"""What csrc/triton needs to know of one kernel on one device. Triton's own binder is asked."""

from __future__ import annotations

import enum
import functools
import inspect
import types
from typing import Any, NamedTuple

import torch

Sees = enum.IntFlag("Sees", "VALUE ONE ALIGNMENT ANNOTATION")
# Triton adds these to the options of every launch, from release to release.
_MODE, _CASTS = "instrumentation_mode", "fpsan_homomorphic_casts"
_RESERVED = ("grid", "warmup", "debug", _MODE, _CASTS)


def _pointer(address: int) -> object:
    return types.SimpleNamespace(dtype=torch.float32, data_ptr=lambda: address)


# Our key does not tell the values of one group apart, so Triton's must not.
_ALIKE = [
    (2, 3, 4, 8, -1, 2**31 - 1),
    (16, 0, 32, 256, -(2**31)),
    (2**31 + 1, 2**40 + 8, -(2**31) - 1),
    (0.5, 1.0, 0.0, 1e300),
    (True, False),
    [*map(_pointer, (0, 16, 32, 4096))],
    [*map(_pointer, (1, 4, 8))],
]


class Plan(NamedTuple):
    names: tuple[str, ...]
    positions: dict[str, int]
    sees: bytes
    defaults: tuple[object, ...]
    knobs: object
    expected: tuple[tuple[object, str, object], ...]
    """The attributes that must keep these values."""
    keyed: tuple[tuple[object, str], ...]
    """The attributes that are part of Triton's key."""
    nests: bool
    """Whether the C launcher takes the kernel's arguments as one tuple, as from Triton 3.7."""
    missing: object = inspect.Parameter.empty


class Memory(NamedTuple):
    """What we keep under our key. The kernel itself stays in Triton's cache alone."""

    their_key: str
    launcher: object
    metadata: object
    is_bare: bool
    """Whether we go past the launcher's Python half, which then has nothing to allocate."""
    fixed: tuple[object, ...]
    """The arguments of the launcher that stand between the function and the kernel's own."""


def describe_kernel(kernels: dict[str, object], kernel: Any) -> Memory | None:
    import triton
    from triton.backends.nvidia import driver

    keys = [key for key, each in [*kernels.items()] if each is kernel]
    if len(keys) != 1 or type(kernel) is not triton.compiler.CompiledKernel:
        return None
    launcher, no_scratch = kernel._run, (None, None)
    metadata = kernel.packed_metadata, None, None, None
    memory = functools.partial(Memory, keys[0], launcher, kernel.packed_metadata)
    if type(launcher) is not driver.CudaLauncher or (
        launcher.global_scratch_size or launcher.profile_scratch_size
    ):
        return memory(False, metadata)
    flags = launcher.launch_cooperative_grid, launcher.launch_pdl
    if not hasattr(driver, "annotate_arguments"):
        return memory(True, (*flags, *no_scratch, *metadata))
    layout = launcher.arg_annotations, launcher.kernel_signature
    return memory(True, (*flags, *metadata, *no_scratch, *layout))


def _sees(binder: Any, count: int) -> list[int] | None:
    def seen(value: object) -> list[Any]:
        return [*binder(*[value] * count)[1]]

    one, two, sixteen, real, aligned, odd = map(seen, (1, 2, 16, 0.5, _pointer(16), _pointer(4)))
    groups = [[*map(seen, group)] for group in _ALIKE]
    flags = []
    for at in range(count):
        if two[at] == ("constexpr", 2):
            flags.append(int(Sees.VALUE))
        elif any(each[at] != group[0][at] for group in groups for each in group):
            return None
        else:
            aligns = sixteen[at] != two[at] or aligned[at] != odd[at]
            sees = Sees.ONE * (one[at] != two[at]) + Sees.ALIGNMENT * aligns
            flags.append(sees + Sees.ANNOTATION * (real[at][0] == two[at][0]))
    return flags


def _plan(backend: object, binder: Any, unchanged: list[tuple[object, str, object]]) -> Plan | str:
    import triton
    from triton.backends.nvidia import compiler, driver

    knobs, active = triton.knobs, triton.runtime.driver.active
    if type(backend) is not compiler.CUDABackend or type(active) is not driver.CudaDriver:
        return "Triton's backend is not NVIDIA's"
    *parameters, _ = inspect.signature(binder).parameters.values()
    if any(p.kind != p.POSITIONAL_OR_KEYWORD or p.name in _RESERVED for p in parameters):
        return "the kernel has a parameter with a star, or with the name of an option"
    if (sees := _sees(binder, len(parameters))) is None:
        return "Triton specialises the kernel in a way that we do not know"
    expected = [*unchanged, (triton.runtime.driver, "_active", active)]
    expected += [(torch.Tensor, "data_ptr", torch._C.TensorBase.data_ptr)]
    expected += [(active, "get_current_device", torch.cuda.current_device)]
    expected += [(active, "get_current_stream", torch._C._cuda_getCurrentRawStream)]
    # A release has only some of these. An instrumented kernel may need more of its launcher.
    off = (knobs.runtime, "add_stages_inspection_hook", None), (knobs.compilation, _MODE, "")
    switches = (knobs.runtime, "debug"), (knobs.compilation, _CASTS)
    return Plan(
        names=tuple(each.name for each in parameters),
        positions={each.name: at for at, each in enumerate(parameters)},
        sees=bytes(sees),
        defaults=tuple(each.default for each in parameters),
        knobs=knobs.runtime,
        expected=(*expected, *(each for each in off if hasattr(*each[:2]))),
        keyed=tuple(each for each in switches if hasattr(*each)),
        nests=hasattr(driver, "annotate_arguments"),
    )


class Planner:
    """It keeps each plan in the kernel's own cache of keys, with itself as the key."""

    def __init__(self, unchanged: list[tuple[object, str]]) -> None:
        self._unchanged = [(owner, name, getattr(owner, name)) for owner, name in unchanged]

    def __call__(self, caches: tuple[Any, ...]) -> Plan | str:
        _, keys, _, backend, binder = caches
        keys[self] = plan = _plan(backend, binder, self._unchanged)
        return plan
