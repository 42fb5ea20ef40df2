"""A real library's C++ operators on the boxed route. Only this environment has torchvision."""

import pytest
import torch

from torch_dlpack_ext import accelerate, explain

vision = pytest.importorskip("torchvision.ops")


def test_nms_and_roi_align_give_the_same():
    torch.manual_seed(0)
    corners = torch.rand(50, 2) * 8
    boxes, scores = torch.cat([corners, corners + torch.rand(50, 2) * 8], 1), torch.rand(50)
    image = torch.rand(1, 3, 16, 16, requires_grad=True)

    def observe():
        pooled = vision.roi_align(image, [boxes], 3, aligned=True)
        with torch.autocast("cpu", torch.bfloat16):
            cast = vision.roi_align(image.bfloat16(), [boxes], 3)
        with pytest.raises(RuntimeError) as raised:
            vision.nms(boxes[:, :3], scores, 0.5)
        values = (
            vision.nms(boxes, scores, 0.5),
            pooled,
            cast,
            *torch.autograd.grad(pooled.sum(), image),
        )
        return [(it.dtype, it.tolist(), type(it.grad_fn)) for it in values], str(raised.value)

    expected = observe()
    with accelerate("torchvision") as handle:
        assert observe() == expected
        assert {"torchvision::nms", "torchvision::roi_align"} <= set(handle.taken)
        assert explain(torch.ops.torchvision.nms, boxes, scores, 0.5).route == "boxed"
