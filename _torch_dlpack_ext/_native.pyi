from collections.abc import Callable, Container
from typing import Any, Protocol, type_check_only

import torch

table: object
table_address: int
key: str

def from_dlpack(
    ext_tensor: object,
    *,
    device: torch.device | str | int | None = None,
    copy: bool | None = None,
    require_contiguous: bool = False,
    require_alignment: int = 0,
) -> torch.Tensor: ...
def to_dlpack(
    tensor: torch.Tensor, /, *, versioned: bool = True, read_only: bool = False
) -> Any: ...

# The module is loaded by path, so the loader passes it around as a value of this type.
@type_check_only
class Native(Protocol):
    __file__: str
    table: object
    table_address: int
    key: str
    from_dlpack: Callable[..., torch.Tensor]
    to_dlpack: Callable[..., Any]
    def dlpack_method(
        self, original: object, parameters: Container[str], default_stream: object = None, /
    ) -> Any: ...
    def legacy_to_dlpack_function(self, original: object, /) -> Any: ...
    def dlpack_device_method(self, original: object, /) -> Any: ...
    def operator_type(self) -> type: ...
    def unless_frames_are_hooked(
        self, usual: Callable[..., Any], hooked: Callable[..., Any], /
    ) -> Callable[..., Any]: ...
    def tvm_ffi_relay(self) -> int: ...
    def self_test(self) -> None: ...
    def resolves_gpu_stream(self) -> bool: ...
    def call_slot(self, slot: int, argument: int, out: int, /) -> tuple[int, Exception | None]: ...
    def call_stream_slot(
        self, slot: int, device_type: int, device_id: int, out: int, /
    ) -> tuple[int, Exception | None]: ...
    def counting_deleter(self) -> int: ...
