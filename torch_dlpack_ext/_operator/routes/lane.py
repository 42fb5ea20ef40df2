"""What a call needs when its tensors are on one type of device, as data for the library."""

import abc
import dataclasses
from typing import Any, NamedTuple

from ..autograd.gradient import Recorder
from ..kernels.kernel import Kernel
from ..rules import Rules


class FillsBuffers(abc.ABC):
    """The owner of the functions that are registered for the overload `.out` and its helper."""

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
