from collections.abc import Callable, Container
from typing import Any, Protocol, type_check_only

import torch

def from_dlpack(
    ext_tensor: object,
    *,
    device: torch.device | str | int | None = None,
    copy: bool | None = None,
    require_contiguous: bool = False,
    require_alignment: int = 0,
) -> torch.Tensor:
    """Return a torch.Tensor on the memory of any DLPack producer or capsule.

    It tries the object's exchange table, then its `__dlpack__`. A subclass's own `__dlpack__` or
    `__torch_function__` comes before a table that it inherits. Device data is ready on torch's
    current stream, but a bare capsule is taken as it comes. Under torch.compile the call is a graph
    break. A write to the result never changes a read-only, JAX or TensorFlow array: on the CPU and
    from torch 2.13 it is shared until the first write, and elsewhere it is copied at once.
    A torch tensor's result shares its version counter, as that of detach() does.

    Args:
        ext_tensor: The array or the capsule.
        device: Anything that torch.device() takes. None keeps the source's.
        copy: True always copies. False never does: it shares a read-only array for good, with a
            UserWarning once per process. None also copies for another device, a reversed
            axis, misaligned elements, or a producer that cannot share. Such a copy is
            contiguous, resolves the conjugate and negative bits, and leaves a lazy clone shared.
            Copying a foreign GPU array waits for the stream, so it fails during graph capture.
        require_contiguous: Refuse a result that is not row-major.
        require_alignment: Refuse to share memory whose first element is not on a multiple of this
            many bytes. A copy always meets it.

    Raises:
        BufferError: A requirement is not met, copy=False forbids a copy, the tensor requires grad,
            or the table refuses it. For a forbidden copy it is also a ValueError.
        torch.OutOfMemoryError: There is no room for a copy. It is also a MemoryError.
        ValueError: The capsule has been used.
        TypeError: The object is not an array. It is also an AttributeError.
    """

def to_dlpack(tensor: torch.Tensor, /, *, versioned: bool = True, read_only: bool = False) -> Any:
    """Return a DLPack capsule on the tensor's memory, without ordering streams.

    A capsule that nobody consumes frees its tensor.

    Args:
        tensor: Any tensor that the exchange table exports.
        versioned: False gives the legacy capsule, which torch.from_dlpack needs before torch 2.9.
        read_only: Set the read-only flag, and leave a copy-on-write tensor shared. It needs the
            versioned capsule.
    """

# The module is loaded by path, so the loader passes it around as a value of this type.
@type_check_only
class Native(Protocol):
    __file__: str
    table: object
    table_address: int
    tvm_ffi_relay: int
    key: str
    from_dlpack: Callable[..., torch.Tensor]
    to_dlpack: Callable[..., Any]
    def dlpack_method(
        self,
        original: object,
        parameters: Container[str],
        default_stream: object = None,
        is_known: bool = True,
        /,
    ) -> Any: ...
    def legacy_to_dlpack_function(self, original: object, /) -> Any: ...
    def dlpack_device_method(self, original: object, /) -> Any: ...
    def operators(self, torch_names: Any, /) -> Any:
        """torch_dlpack_ext/_operator/native_types.pyi has both types."""
    def triton(
        self, known: tuple[object, ...], members: dict[str, Any], /, *theirs: object
    ) -> tuple[Any, Any, Any, Any]:
        """Ours for each of Triton's three methods, and Launches.find_obstacle."""
    def watch_for_tvm_ffi(self, notify: Callable[[], bool], /) -> None: ...
    def know_tvm_ffi(
        self,
        library: bytes,
        function_type: type,
        relay: object,
        constants: object,
        judge: object,
        /,
    ) -> None: ...
    def take_tvm_ffi_calls(self, cls: type, is_wanted: bool, /) -> None: ...
    def try_tvm_ffi_call(
        self, on_declining: Callable[[], object], function: object, args: tuple[Any, ...], /
    ) -> Any: ...
    def observe_tvm_ffi_calls(self, observer: Callable[..., Any] | None, /) -> None: ...
    def self_test(self) -> torch.Tensor: ...
    def resolves_gpu_stream(self) -> bool: ...
