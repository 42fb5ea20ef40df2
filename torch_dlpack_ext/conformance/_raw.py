"""DLPack's structs and a table's raw slots, for code that must see exactly what a slot does."""

import ctypes
import dataclasses
from collections.abc import Sequence
from ctypes import POINTER, addressof, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from typing import Any

from _torch_dlpack_ext import tables

from ._probes import probes

CPU, CUDA, CUDA_HOST, METAL, ROCM, ROCM_HOST, EXT_DEV, CUDA_MANAGED = 1, 2, 3, 8, 10, 11, 12, 13
TPU_HOST = 20
HOST_TYPES = (CPU, CUDA_HOST, ROCM_HOST, TPU_HOST)
READ_ONLY, COPIED, PADDED = 1, 2, 4
FLOAT32 = (2, 32, 1)

DType = tuple[int, int, int]
Numbers = Sequence[int] | None


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape_pointer", POINTER(c_int64)),
        ("strides_pointer", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )

    @classmethod
    def make(
        cls,
        shape: Numbers,
        strides: Numbers = None,
        dtype: DType = FLOAT32,
        device: tuple[int, int] = (CPU, 0),
        **fields: Any,
    ) -> "DLTensor":
        """None is a NULL pointer. `fields` may contradict the rest, to make a malformed tensor."""
        arrays = [None if a is None else (c_int64 * len(a))(*a) for a in (shape, strides)]
        tensor = cls(None, *device, len(shape or ()), *dtype, *arrays, 0)
        for name, value in fields.items():
            setattr(tensor, name, value)
        return tensor

    @property
    def dtype(self) -> DType:
        return self.code, self.bits, self.lanes

    @property
    def device(self) -> tuple[int, int]:
        return self.device_type, self.device_id

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.shape_pointer[: self.ndim]) if self.ndim else ()

    @property
    def strides(self) -> tuple[int, ...]:
        """Row-major where the pointer is NULL."""
        if self.strides_pointer:
            return tuple(self.strides_pointer[: self.ndim])
        strides, step = [], 1
        for size in reversed(self.shape):
            strides.append(step)
            step *= max(size, 1)
        return tuple(reversed(strides))

    @property
    def start(self) -> int:
        return int((self.data or 0) + self.byte_offset)

    def read(self) -> bytes:
        """The elements of a host tensor, in row-major order. Needs whole bytes per element."""
        if 0 in self.shape:
            return b""
        itemsize = self.bits * self.lanes // 8
        offsets = [0]
        for size, stride in zip(self.shape, self.strides, strict=True):
            offsets = [at + index * stride * itemsize for at in offsets for index in range(size)]
        return b"".join(ctypes.string_at(self.start + at, itemsize) for at in offsets)


class Managed(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", DLTensor),
    )

    def delete(self, *, with_gil: bool = True) -> None:
        if self.deleter:
            (_DeleterWithGil if with_gil else _Deleter)(self.deleter)(addressof(self))


def open_capsule(capsule: object) -> tuple[DLTensor, int]:
    """The tensor and flags inside a capsule of either format, which keeps owning them."""
    name = tables.c_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)(capsule)
    pointer = tables.c_api("PyCapsule_GetPointer", c_void_p, ctypes.py_object, ctypes.c_char_p)
    if name == b"dltensor_versioned":
        managed = Managed.from_address(pointer(capsule, name))
        return managed.tensor, managed.flags
    return DLTensor.from_address(pointer(capsule, b"dltensor")), 0


class Foreign:
    """A managed tensor on numbered bytes, which counts its deleter's calls.

    Never freed: a faulty table may touch it at any later time.
    """

    def __init__(
        self,
        shape: Numbers = (2, 3),
        strides: Numbers = None,
        *,
        version: tuple[int, int] = (1, 3),
        flags: int = 0,
        deleter: bool = True,
        **fields: Any,
    ) -> None:
        self.memory = (c_int64 * 256).from_buffer_copy(bytes(n % 61 for n in range(2048)))
        self._calls = c_int64(0)
        self.managed = Managed(
            *version,
            addressof(self._calls),
            probes().counting_deleter() if deleter else None,
            flags,
            DLTensor.make(shape, strides, **{"data": addressof(self.memory), **fields}),
        )
        tables.c_api("Py_IncRef", None, ctypes.py_object)(self)

    @property
    def deleted(self) -> int:
        return self._calls.value


@dataclasses.dataclass
class Outcome:
    code: int
    value: Any
    """What the slot wrote, if it returned 0."""
    error: Any
    """The pending Python exception; for the allocator, the (kind, message) of each SetError."""


_SetError = ctypes.CFUNCTYPE(None, c_void_p, ctypes.c_char_p, ctypes.c_char_p)
_Deleter = ctypes.CFUNCTYPE(None, c_void_p)
_DeleterWithGil = ctypes.PYFUNCTYPE(None, c_void_p)
_Allocator = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, c_void_p, c_void_p, c_void_p)


class Table(ctypes.Structure):
    """DLPackExchangeAPI."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("previous", c_void_p),
        ("allocate_slot", c_void_p),
        ("export_slot", c_void_p),
        ("import_slot", c_void_p),
        ("borrow_slot", c_void_p),
        ("stream_slot", c_void_p),
    )

    @classmethod
    def of(cls, owner: type) -> "Table":
        """The type's table of major version 1. Raises ValueError where it has none."""
        for address, version in tables.version_chain(tables.address_of(tables.attribute_of(owner))):
            if version[0] == 1:
                return cls.from_address(address)
        raise ValueError(f"{owner.__name__} has no exchange table of version 1")

    def borrow(self, obj: object) -> Outcome:
        out = DLTensor()
        code, error = probes().call_slot(self.borrow_slot, id(obj), addressof(out))
        return Outcome(code, out if code == 0 else None, error)

    def export(self, obj: object) -> Outcome:
        out = c_void_p()
        code, error = probes().call_slot(self.export_slot, id(obj), addressof(out))
        return Outcome(code, self._managed(code, out), error)

    def import_(self, managed: Managed) -> Outcome:
        out = c_void_p()
        code, error = probes().call_slot(self.import_slot, addressof(managed), addressof(out))
        if code != 0 or not out.value:
            return Outcome(code, None, error)
        # ctypes.cast() would make a cycle at each call, which can look like the table's leak.
        result = ctypes.py_object.from_address(addressof(out)).value
        tables.c_api("Py_DecRef", None, c_void_p)(out)
        return Outcome(code, result, error)

    def allocate(self, prototype: DLTensor, *, set_error: bool = True) -> Outcome:
        """Without the GIL."""
        out, errors, context = c_void_p(), [], addressof(prototype)

        def record(given: int | None, kind: bytes | None, message: bytes | None) -> None:
            texts = [(text or b"").decode(errors="replace") for text in (kind, message)]
            errors.append(tuple(texts) if given == context else ("", "wrong error_ctx"))

        callback = _SetError(record) if set_error else None
        code = _Allocator(self.allocate_slot)(
            addressof(prototype), addressof(out), context, callback
        )
        return Outcome(code, self._managed(code, out), errors)

    def stream(self, device_type: int, device_id: int = 0) -> Outcome:
        """The value is -1 where the slot did not write one."""
        out = ctypes.c_ssize_t(-1)
        call = probes().call_stream_slot
        code, error = call(self.stream_slot, device_type, device_id, addressof(out))
        return Outcome(code, out.value if code == 0 else None, error)

    @staticmethod
    def _managed(code: int, out: c_void_p) -> Managed | None:
        return Managed.from_address(out.value) if code == 0 and out.value else None


def resident_bytes() -> int:
    """The process's memory now; its peak where the system does not tell. 0 on Windows."""
    try:
        import resource
    except ImportError:
        return 0
    try:
        with open("/proc/self/statm", "rb") as statm:
            return int(statm.read().split()[1]) * resource.getpagesize()
    except OSError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
