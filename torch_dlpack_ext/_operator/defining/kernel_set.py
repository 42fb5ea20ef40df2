"""An operator's kernels, one for each type of device."""

from typing import Any

from _torch_dlpack_ext import settings

from .. import torch_internals
from ..kernels.checks import CheckedKernel
from ..kernels.own_kernel import OwnKernel
from ..native import hidden_from_dynamo, lock
from ..routes.attach import Attachment, find_overload
from ..schema.declaration import Declaration
from ..torch_internals import Function
from .level import Level


class KernelSet:
    """The key None stands for any device."""

    definition: Any
    """Torch's, which is made once the first kernel has been accepted."""

    def __init__(self, function: Function, declaration: Declaration, level: Level) -> None:
        self.declaration, self.level = declaration, level
        self._is_checked = settings.is_set("CHECK_OPS")
        self.by_device: dict[str | None, OwnKernel] = {}
        self.attachments: list[Attachment] = []
        self.fake: Function | None = None
        self.autocast: dict[str, Any] = {}
        """The dtype of each device type's autocast rule."""
        self.first = self.make(function)

    def make(self, function: Function) -> OwnKernel:
        return OwnKernel(function, self.declaration, self.renew)

    def register(self, device_types: list[str | None], kernel: OwnKernel) -> None:
        with lock:
            try:
                for device_type in device_types:
                    torch_internals.register_kernel(
                        self.definition, device_type, self._entry_for(kernel)
                    )
                    self.by_device[device_type] = kernel
            finally:
                self.renew()

    def kernel_for(self, device_type: str | None) -> OwnKernel | None:
        """The one that the dispatcher would pick."""
        key = device_type if device_type in self.by_device else None
        is_own = self.level >= Level.OWN_KERNELS
        if (
            key in self.by_device
            and is_own
            and key in torch_internals.disabled_devices(self.definition)
        ):
            return self.first
        return self.by_device.get(key)

    def _entry_for(self, kernel: OwnKernel) -> Function:
        if not self._is_checked:
            return kernel.call
        overload = find_overload(self.declaration.signature.name)
        return CheckedKernel(kernel, overload, lambda: self.fake is not None).call

    def renew(self) -> None:
        """Brings torch's functions and our routes into line with the kernels that are enabled."""
        if self.level < Level.OWN_KERNELS:
            return
        with lock:
            for device_type, kernel in self.by_device.items():
                entry = hidden_from_dynamo(self._entry_for(self.kernel_for(device_type) or kernel))
                torch_internals.backend_functions(self.definition)[device_type] = entry
            for attachment in self.attachments:
                attachment.renew()
