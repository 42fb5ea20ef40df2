"""What both export slots hand out."""

import ctypes
import mmap

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from support import DTYPES, assert_refused, bytes_of, numbered
from support.special import CONTEXTS, Subclass, Wrapper

pytestmark = pytest.mark.contract


def grid():
    return torch.arange(48.0).reshape(2, 4, 6)


def inference_tensor():
    with torch.inference_mode():
        return grid()


class Mixin:
    pass


class Deep(Mixin, Subclass):
    pass


LAYOUTS = {
    "contiguous": grid,
    "0-d": lambda: torch.tensor(3.0),
    "offset view": lambda: grid()[1, 1:, ::2],
    "transposed": lambda: grid().permute(2, 0, 1),
    "expanded": lambda: grid()[:, :1].expand(2, 5, 6),
    "overlapping": lambda: grid().unfold(2, 3, 1),
    "channels last": lambda: grid().reshape(2, 2, 3, 4).to(memory_format=torch.channels_last),
    "size-1 axes": lambda: grid().as_strided((1, 3, 1), (40, 2, 7)),
    "64 dims": lambda: grid().reshape((1,) * 61 + (2, 4, 6)),
    "requires grad": lambda: grid().requires_grad_() * 2,
    "parameter": lambda: torch.nn.Parameter(grid()),
    "inference": inference_tensor,
    "subclass": lambda: grid().as_subclass(Subclass),
    "subclass of a subclass": lambda: grid().as_subclass(Deep),
    "dispatch subclass with storage": lambda: torch.Tensor._make_subclass(Wrapper, grid()[1]),
    "shared memory": lambda: grid().share_memory_(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dense_tensors_are_described_exactly(slot, layout):
    tensor = LAYOUTS[layout]()
    out = slot(tensor).value
    assert (out.shape, out.strides) == (tensor.shape, tensor.stride())
    assert (out.data, out.byte_offset) == (tensor.data_ptr(), 0)
    assert (out.device, out.dtype) == ((1, 0), (2, 32, 1))
    assert out.strides_pointer or out.ndim == 0
    assert out.read() == bytes_of(tensor)


def test_version_and_flags(table):
    managed = table.export(grid()).value
    assert (managed.major, managed.minor, managed.flags) == (1, 3, 0)
    assert (table.major, table.minor, table.previous) == (1, 3, None)


def test_more_than_two_to_the_31_elements(slot, table):
    size = 2**31 + 8
    tensor = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
    tail = tensor[2**31 :]
    assert slot(tensor).value.shape == (size,)
    assert slot(tail).value.data == tensor.data_ptr() + 2**31
    assert table.import_(table.export(tensor).value).value.numel() == size


@pytest.mark.parametrize("shape", [(0,), (2, 0, 3)])
def test_no_elements_give_null_data(slot, shape):
    for tensor in (torch.empty(shape), grid().as_strided(shape, [1] * len(shape), 5)):
        out = slot(tensor).value
        assert (out.data, out.shape, out.strides) == (None, shape, tensor.stride())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(slot, dtype):
    tensor = numbered(dtype, 3, 4)[1:, 1:]
    out = slot(tensor).value
    assert (out.dtype, out.read()) == (DTYPES[dtype], bytes_of(tensor))


@pytest.mark.parametrize(
    "name", [f"{kind}{bits}" for kind in ("int", "uint") for bits in range(1, 8)]
)
def test_sub_byte_integers_are_bytes_without_a_flag(table, name):
    if not hasattr(torch, name):
        pytest.skip(f"no torch.{name}")
    managed = table.export(torch.empty(3, dtype=getattr(torch, name))).value
    assert (managed.tensor.dtype, managed.flags) == ((int(name[0] == "u"), 8, 1), 0)


@pytest.mark.parametrize("context", CONTEXTS)
def test_any_mode_may_be_active(slot, context):
    tensor = grid()[:1, :, :1]
    out = CONTEXTS[context](lambda: slot(tensor)).value
    assert (out.data, out.strides) == (tensor.data_ptr(), tensor.stride())


def test_copy_on_write_is_materialised_first(slot):
    sibling = torch.ones(4)
    lazy = torch._lazy_clone(sibling)
    ctypes.memset(slot(lazy).value.data, 0, 16)
    assert (lazy.tolist(), sibling.tolist()) == ([0] * 4, [1] * 4)


@pytest.mark.parametrize(("device", "expected"), [("cpu", (1, 0)), ("cuda", (2, 0))])
def test_fake_tensor_gives_its_layout_and_null(slot, capfd, device, expected):
    with FakeTensorMode():
        fake = torch.empty_strided((4, 3), (1, 4), dtype=torch.half, device=device)
        out = slot(fake).value
    assert (out.data, out.shape, out.strides) == (None, (4, 3), (1, 4))
    assert (out.device, out.dtype) == (expected, (2, 16, 1))
    assert capfd.readouterr().err == ""


def test_fake_view_with_an_offset_is_null_too(slot, table):
    with FakeTensorMode():
        fake = torch.ones(4, 6)[2]
    assert slot(fake).value.data is None
    assert_refused(table.import_(table.export(fake).value), "data is NULL")


def test_fake_tensor_is_refused_where_torch_forbids_data_ptr(slot):
    import torch._functorch.config as config

    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False), FakeTensorMode():
        assert_refused(slot(torch.ones(3)), "data pointer")


def test_symbolic_sizes_are_refused(slot):
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    fake = FakeTensorMode(shape_env=ShapeEnv()).from_tensor(torch.ones(4, 6), static_shapes=False)
    assert_refused(slot(fake), "symbolic")
