import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from support.special import conjugated, negated, shrunk
from torch_dlpack_ext import to_dlpack
from torch_dlpack_ext.conformance._raw import READ_ONLY, open_capsule


@pytest.mark.parametrize(
    ("options", "name", "flags"),
    [
        ({}, "dltensor_versioned", 0),
        ({"versioned": False}, "dltensor", 0),
        ({"read_only": True}, "dltensor_versioned", READ_ONLY),
    ],
)
def test_an_unconsumed_capsule_holds_the_memory_until_it_dies(options, name, flags):
    source = torch.nn.Parameter(torch.ones(4, 6)[1:2, 2:])
    storage, address = StorageWeakRef(source.untyped_storage()), source.data_ptr()
    capsule = to_dlpack(source, **options)
    del source
    tensor, found_flags = open_capsule(capsule)
    assert f'"{name}"' in repr(capsule)
    assert (tensor.data, tensor.shape, tensor.strides) == (address, (1, 4), (6, 1))
    assert (found_flags, storage.expired()) == (flags, False)
    del capsule
    assert storage.expired()


def test_torch_consumes_the_legacy_capsule():
    assert torch.from_dlpack(to_dlpack(torch.arange(3), versioned=False)).tolist() == [0, 1, 2]


def test_read_only_leaves_copy_on_write_shared():
    original = torch.arange(4.0)
    clone = torch._lazy_clone(original)
    capsule = to_dlpack(clone, read_only=True)
    assert torch._C._is_cow_tensor(clone)
    before = open_capsule(capsule)[0].read()
    clone.zero_()
    original.zero_()
    del original, clone
    assert open_capsule(capsule)[0].read() == before == torch.arange(4.0).numpy().tobytes()


def test_writable_materialises_copy_on_write():
    original = torch.ones(4)
    torch.from_dlpack(to_dlpack(torch._lazy_clone(original), versioned=False)).zero_()
    assert original.tolist() == [1] * 4


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("make", [conjugated, negated, lambda: shrunk(0)])
def test_the_tables_refusals_apply(make, read_only):
    with pytest.raises(BufferError):
        to_dlpack(make(), read_only=read_only)


def test_bad_arguments():
    with pytest.raises(TypeError, match="got list"):
        to_dlpack([1])
    with pytest.raises(TypeError, match="by keyword"):
        to_dlpack(torch.ones(1), False)
    with pytest.raises(BufferError, match="versioned=True"):
        to_dlpack(torch.ones(1), versioned=False, read_only=True)
