"""What a tensor that comes back through DLPack shares with its source."""

import io

import pytest
import torch

from support import echo
from support.special import Subclass
from torch_dlpack_ext import from_dlpack, to_dlpack

pytestmark = pytest.mark.contract


@pytest.fixture(params=["echo", "from_dlpack", "capsule"])
def trip(request):
    return {
        "echo": echo,
        "from_dlpack": from_dlpack,
        "capsule": lambda tensor: from_dlpack(to_dlpack(tensor, versioned=False)),
    }[request.param]


# With the bytes that each spans.
PARTS = {
    "whole": (lambda x: x, 24),
    "transposed": (lambda x: x.view(2, 3).t(), 24),
    "start": (lambda x: x[:2], 8),
    "end": (lambda x: x[2:], 16),
    "both ends": (lambda x: x[::5], 24),
    "one element, expanded": (lambda x: x[0].expand(6), 4),
}


@pytest.mark.parametrize("view", PARTS)
def test_the_result_gets_a_fixed_storage_that_spans_only_it(trip, view):
    source = PARTS[view][0](torch.arange(6.0))
    back = trip(source)
    storage = back.untyped_storage()
    assert (storage.nbytes(), storage.resizable()) == (PARTS[view][1], False)
    assert (back.data_ptr(), back.storage_offset()) == (source.data_ptr(), 0)
    assert torch.equal(back, source)


def test_saving_a_part_does_not_write_the_rest(trip):
    torch.save(trip(torch.zeros(1 << 18)[:4]), file := io.BytesIO())
    assert file.tell() < 4096


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_part_cannot_grow_into_the_rest(trip):
    source = torch.zeros(4)
    with pytest.raises(RuntimeError, match="not resizable"):
        torch.add(torch.ones(4), 8, out=trip(source[:2]))
    assert source.tolist() == [0] * 4


class Halving(torch.Tensor):
    def __dlpack__(self, **options):
        return self.as_subclass(torch.Tensor)[:2].numpy().__dlpack__(**options)


def assert_backward_notices(write):
    leaf, saved = torch.ones(4, requires_grad=True), torch.full((4,), 3.0)
    loss = (leaf * saved).sum()
    write(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dress", [lambda x: x, lambda x: x[1:], lambda x: x.as_subclass(Subclass)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_write_to_from_dlpacks_result_is_one_to_the_source(dress, mode):
    def write(saved):
        with mode():
            from_dlpack(dress(saved)).fill_(7)

    assert_backward_notices(write)


def test_also_where_a_subclass_describes_its_memory_in_its_own_way():
    assert_backward_notices(lambda saved: from_dlpack(saved.as_subclass(Halving)).fill_(7))


def test_a_write_to_the_source_is_one_to_from_dlpacks_result():
    source = torch.ones(2)
    loss = (torch.ones(2, requires_grad=True) * from_dlpack(source)).sum()
    source.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_copy_has_a_version_of_its_own():
    source = torch.ones(2)
    from_dlpack(source, copy=True).add_(1)
    assert source._version == 0


def test_an_inference_tensor_has_none_to_share(trip):
    with torch.inference_mode():
        source = torch.ones(2)
        assert trip(source).add_(1).is_inference()
    assert trip(source).add_(1).tolist() == source.tolist() == [3, 3]


def test_the_result_is_an_ordinary_tensor(trip):
    back = trip(torch.ones(2, 3, 2, 2).to(memory_format=torch.channels_last))
    for alias in (back.detach(), back.data, torch.nn.Parameter(back)):
        assert alias.is_contiguous(memory_format=torch.channels_last)
        assert (alias.numel(), alias.data_ptr()) == (24, back.data_ptr())
    (back.requires_grad_() * back).sum().backward()
    assert back.grad.eq(2).all()
    back.detach().add_(1)
    assert back._version == 1
