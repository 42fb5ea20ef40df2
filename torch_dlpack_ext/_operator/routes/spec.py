"""What an operator does on the way to its kernel, as data for the library."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any, NamedTuple

from _torch_dlpack_ext.fingerprint import torch_release

from ..autograd.gradient import Recorder
from ..kernels.kernel import Kernel


@dataclasses.dataclass(frozen=True)
class Rules:
    """The defaults are those of an operator that has only `Library.define` and `impl`."""

    knows_autograd: bool = True
    """False where its owner has an autograd kernel that only the dispatcher can run."""
    passes_gradients_through: bool = False
    """Whether autograd records what the kernel does, as for a CompositeImplicitAutograd one."""
    runs_below_autograd: bool = False
    runs_without_grad_mode: bool = False
    knows_versions: bool = True
    """The same as `knows_autograd`, for the key ADInplaceOrView."""
    bumps_versions: bool = False
    bumps_inference_tensors: bool = False
    """Which fails outside of inference mode."""
    hides_inner_writes: bool = False
    """Whether the kernel's own in-place calls leave versions alone."""


# Those of torch.library.custom_op. The self-test holds them against the running torch.
CUSTOM_OP_RULES = Rules(
    runs_below_autograd=True,
    runs_without_grad_mode=torch_release() < (2, 5),
    bumps_versions=True,
    bumps_inference_tensors=torch_release() < (2, 5),
    hides_inner_writes=torch_release() < (2, 13),
)


# Those of an operator's overload `.out` and of its helper, which have no gradient.
BUFFER_RULES = Rules(runs_below_autograd=True, bumps_versions=True)


class FillsBuffers(abc.ABC):
    """The owner of the functions that are registered for those two."""

    @abc.abstractmethod
    def kernel_for(self, device_type: str) -> Kernel | None: ...


class Assumption(NamedTuple):
    """A dict's value, or whether a set has a member. Each call checks that it still holds."""

    container: dict[Any, Any] | set[Any]
    key: object
    expected: object


@dataclasses.dataclass(frozen=True)
class Lane:
    """The way of the tensors of one device type."""

    rules: Rules
    kernel: Kernel | None
    obstacle: str | None = None
    """Why there is no kernel."""
    recorder: Recorder | None = None
    assumptions: tuple[Assumption, ...] = ()
    is_boxed: bool = False
    """Whether its calls, which have no kernel that we could call, take the boxed route."""
