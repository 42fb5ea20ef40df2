"""Producers with one fault each, as targets for the checker: `support.faulty:NAME`.

Each wraps a sound table, and names the rule that must catch it.
"""

import ctypes
import os
import time
from ctypes import PYFUNCTYPE, addressof, c_int, c_ssize_t, c_void_p

import torch

from _torch_dlpack_ext import tables
from tools import cxx
from torch_dlpack_ext import to_dlpack
from torch_dlpack_ext.conformance._raw import DLTensor, Foreign, Managed, Table, open_capsule

from . import NATIVE, kit_example

FAULTS = {}
_kept = []


def sound_arrays():
    array = kit_example("tiny_array").Array
    return [array(2, 3), array(0, 3)]


def slow_parameter():
    time.sleep(1.6)
    return torch.nn.Parameter(torch.ones(2))


def tvm_ffi_wrappers():
    from tvm_ffi.core import DLTensorTestWrapper, from_dlpack

    return [DLTensorTestWrapper(from_dlpack(torch.arange(6.0).reshape(2, 3)))]


def _object(address):
    return ctypes.cast(address, ctypes.py_object).value


def _written(out):
    return Managed.from_address(c_void_p.from_address(out).value)


class Sound:
    """Passes each slot on to a sound table. Arguments are addresses."""

    base = None  # the kit's example array

    def __init_subclass__(cls, catches, severity):
        FAULTS[cls.__name__] = (catches, severity)
        cls.published = None

    def __new__(cls):
        """The target: samples of a type with the faulty table."""
        if cls.published is None:
            cls.published = object.__new__(cls).publish()
        return torch.arange(6.0) if cls.base else cls.published(2, 3)

    def publish(self):
        owner = self.base or type("Faulty", (kit_example("tiny_array").Array,), {})
        self.inner = Table.of(owner)
        make = ctypes.PyDLL(cxx.shared(NATIVE / "scripted_table.cpp")).scripted_table
        make.restype = c_void_p
        script = ctypes.py_object(lambda slot, *arguments: getattr(self, slot)(*arguments))
        table = Table.from_buffer_copy(Table.from_address(make(script)))
        if not self.inner.borrow_slot and type(self).borrow is Sound.borrow:
            table.borrow_slot = None
        _kept.append(table)
        setattr(owner, tables.STANDARD_NAME, tables.as_capsule(addressof(table)))
        setattr(owner, tables.LEGACY_NAME, addressof(table))
        self.spoil(owner, table)
        return owner

    def spoil(self, owner, table):
        pass

    def _pass_on(self, slot, *arguments):
        return PYFUNCTYPE(c_int, *[c_ssize_t] * len(arguments))(slot)(*arguments)

    def allocate(self, prototype, out, context, set_error):
        return self._pass_on(self.inner.allocate_slot, prototype, out, context, set_error)

    def export(self, source, out, *_):
        return self._pass_on(self.inner.export_slot, source, out)

    def import_(self, managed, out, *_):
        return self._pass_on(self.inner.import_slot, managed, out)

    def borrow(self, source, out, *_):
        return self._pass_on(self.inner.borrow_slot, source, out)

    def stream(self, device_type, device_id, out, _):
        return self._pass_on(self.inner.stream_slot, device_type, device_id, out)


def _leaking(slot):
    def call(self, *arguments):
        _kept.append(b"x" * 200 + bytes(1))
        return slot(self, *arguments)

    return call


def _then_change(slot, change):
    def call(self, first, out, *rest):
        code = slot(self, first, out, *rest)
        if code == 0:
            change(_written(out))
        return code

    return call


class IntAttribute(Sound, catches="table.attribute", severity="breach"):
    def spoil(self, owner, table):
        setattr(owner, tables.STANDARD_NAME, addressof(table))


class LoopingChain(Sound, catches="table.version", severity="breach"):
    def spoil(self, owner, table):
        table.previous = addressof(table)


class MissingSlot(Sound, catches="table.slots", severity="breach"):
    def spoil(self, owner, table):
        table.allocate_slot = None


class SilentFailure(Sound, catches="export.result", severity="breach"):
    def export(self, *_):
        return -1


class NothingExports(Sound, catches="export.result", severity="breach"):
    def export(self, *_):
        raise BufferError("never")


class OtherBorrow(Sound, catches="export.agreement", severity="wrong value"):
    def borrow(self, source, out, *_):
        ctypes.memmove(out, addressof(Foreign().managed.tensor), ctypes.sizeof(DLTensor))
        return 0


class KeptReference(Sound, catches="export.lifetime", severity="breach"):
    def export(self, source, out, *_):
        _kept[1:] = [_object(source)]
        return super().export(source, out)


class LeakyExport(Sound, catches="export.leak", severity="breach"):
    export = _leaking(Sound.export)


class IgnoredOffset(Sound, catches="import.good", severity="wrong value"):
    def import_(self, managed, out, *_):
        copy = Managed.from_buffer_copy(Managed.from_address(managed))
        copy.tensor.byte_offset = 0
        _kept.append(copy if Managed.from_address(managed).tensor.byte_offset else None)
        return super().import_(addressof(copy) if _kept[-1] else managed, out)


class DoubleDelete(Sound, catches="import.good", severity="breach"):
    def import_(self, managed, out, *_):
        code = super().import_(managed, out)
        Managed.from_address(managed).delete()
        return code


class Aborting(Sound, catches="import.malformed", severity="crash"):
    def import_(self, managed, out, *_):
        if Managed.from_address(managed).tensor.ndim < 0:
            os.abort()
        return super().import_(managed, out)


class FreeingOnFailure(Sound, catches="import.ownership", severity="note"):
    def import_(self, managed, out, *_):
        try:
            return super().import_(managed, out)
        except Exception:
            Managed.from_address(managed).delete()
            raise


class LeakyImport(Sound, catches="import.leak", severity="breach"):
    import_ = _leaking(Sound.import_)


class OtherDType(Sound, catches="allocate.good", severity="wrong value"):
    allocate = _then_change(Sound.allocate, lambda managed: setattr(managed.tensor, "code", 0))


class NoSetError(Sound, catches="allocate.bad", severity="breach"):
    def allocate(self, prototype, out, context, _):
        return super().allocate(prototype, out, context, 0)


class LeakyAllocator(Sound, catches="allocate.leak", severity="breach"):
    allocate = _then_change(Sound.allocate, lambda managed: setattr(managed, "deleter", None))


class Hanging(Sound, catches="stream", severity="crash"):
    def stream(self, *_):
        time.sleep(60)


class PositiveCode(Sound, catches="stream", severity="breach"):
    def stream(self, *_):
        return 1


def _exporting(replace):
    def export(self, source, out, *_):
        replacement = replace(_object(source))
        return Sound.export(self, id(replacement), out)

    return export


class LostSign(Sound, catches="torch.sign", severity="wrong value"):
    base = torch.Tensor
    export = _exporting(lambda tensor: tensor.conj() if tensor.is_conj() else tensor)


class NoMemory(Sound, catches="torch.memory", severity="wrong value"):
    base = torch.Tensor
    export = _exporting(lambda tensor: torch.ones(3) if tensor.is_meta else tensor)


class SharedShape(Sound, catches="torch.lifetime", severity="wrong value"):
    base = torch.Tensor

    def export(self, source, out, *_):
        code = super().export(source, out)
        _kept[1:] = [tensor := _object(source)]
        _written(out).tensor.shape_pointer = self.inner.borrow(tensor).value.shape_pointer
        return code


class SharedWrites(Sound, catches="torch.shared", severity="wrong value"):
    base = torch.Tensor

    def export(self, source, out, *_):
        shared = to_dlpack(_object(source), read_only=True)
        code = super().export(source, out)
        _written(out).tensor.data = open_capsule(shared)[0].data
        return code


class RewrittenStrides(Sound, catches="torch.layout", severity="hazard"):
    base = torch.Tensor
    export = _exporting(lambda t: t.squeeze().view(t.shape) if t.ndim == 3 else t)


class HalfForBFloat(Sound, catches="torch.dtype", severity="wrong value"):
    base = torch.Tensor
    export = _exporting(lambda t: t.view(torch.half) if t.dtype is torch.bfloat16 else t)
