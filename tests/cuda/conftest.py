"""These tests run on a real GPU (`make gpu`) and on the stand-in (`make cuda`)."""

import pytest
import torch

from support.gpu import DEVICES


@pytest.fixture(params=DEVICES, ids=str)
def device(request):
    """Each GPU in turn, while the first stays the current one. Without any, the test is skipped."""
    return request.param


@pytest.fixture
def side(device):
    """A stream that is current for the test. This makes its device the current one."""
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        yield stream
