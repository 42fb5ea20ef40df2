"""What both export slots refuse, and how."""

import ctypes
import sys
from unittest import mock

import numpy as np
import pytest
import torch

from support import assert_refused
from support.special import conjugated, negated, shrunk, wrapper
from torch_dlpack_ext.conformance._probes import probes

pytestmark = [pytest.mark.contract, pytest.mark.filterwarnings("ignore::UserWarning")]


def strided_past_the_end():
    view = torch.ones(4, 6)[:, 0]
    view.untyped_storage().resize_(18 * 4)
    return view


def nested(**options):
    return torch.nested.nested_tensor([torch.ones(2, 2), torch.ones(3, 2)], **options)


REFUSED = {
    "conjugate": (conjugated, "resolve_conj()"),
    "negative": (negated, "resolve_neg()"),
    "meta": (lambda: torch.empty(3, device="meta"), "meta"),
    "empty meta": (lambda: torch.empty(0, device="meta"), "meta"),
    "zero tensor": (lambda: torch._efficientzerotensor(3), "ZeroTensor"),
    "wrapper": (lambda: wrapper(2, 3), "to_local()"),
    "empty wrapper": (lambda: wrapper(0), "to_local()"),
    "freed": (lambda: shrunk(0), "has 0 bytes"),
    "one byte short": (lambda: shrunk(71), "has 71 bytes"),
    "strided and short": (strided_past_the_end, "has 72 bytes"),
    "coo": (lambda: torch.eye(2).to_sparse(), "sparse"),
    "csr": (lambda: torch.eye(2).to_sparse_csr(), "sparse"),
    "mkldnn": (lambda: torch.eye(2).to_mkldnn(), "mkldnn"),
    "nested": (nested, "nested"),
    "jagged": (lambda: nested(layout=torch.jagged), "nested"),
    "quantized": (lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), "quantized"),
    "bits8": (lambda: torch.empty(2, dtype=torch.bits8), "Bits8 has no DLPack code"),
    "bits16": (lambda: torch.empty(2, dtype=torch.bits16), "Bits16 has no DLPack code"),
    "rank": (lambda: torch.empty((1,) * 1025), "ndim is 1025"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused_with_cause_and_remedy(slot, case):
    if case == "mkldnn" and not torch.backends.mkldnn.is_available():
        pytest.skip("no mkldnn")
    make, words = REFUSED[case]
    tensor = make()
    references = sys.getrefcount(tensor)
    outcome = slot(tensor)
    assert_refused(outcome, words)
    assert "; " in str(outcome.error)
    assert outcome.error.dlpack_final is True
    assert sys.getrefcount(tensor) == references


@pytest.mark.skipif(not hasattr(torch._C, "_storage_Use_Count"), reason="torch does not tell")
def test_a_refusal_holds_no_storage(table):
    tensor = shrunk(71)
    storage = tensor.untyped_storage()
    before = torch._C._storage_Use_Count(storage._cdata)
    assert table.export(tensor).code == -1
    assert torch._C._storage_Use_Count(storage._cdata) == before


def test_storage_that_just_covers_the_view_is_enough(slot):
    tensor = shrunk(72)
    assert slot(tensor).value.data == tensor.data_ptr()


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_transform_wrappers(slot, transform):
    outcomes = []
    transform(lambda x: (outcomes.append(slot(x)), x.sum())[1])(torch.ones(2, 3))
    assert_refused(outcomes[0], "no memory of its own")


def test_dtensor(slot, tmp_path):
    from torch.distributed._tensor import DeviceMesh, DTensor, Replicate

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    tensor = DTensor.from_local(torch.ones(3), DeviceMesh("cpu", [0]), [Replicate()])
    assert_refused(slot(tensor), "to_local()")
    assert slot(tensor.to_local()).value.shape == (3,)


@pytest.mark.parametrize("make", [object, lambda: np.ones(2), lambda: mock.Mock(spec=torch.Tensor)])
def test_not_a_tensor(slot, make):
    assert_refused(slot(make()), "expected a torch.Tensor", TypeError)


@pytest.mark.parametrize("name", ["borrow_slot", "export_slot", "import_slot"])
def test_null_arguments(table, name):
    out = ctypes.create_string_buffer(128)
    for arguments in ((0, ctypes.addressof(out)), (ctypes.addressof(out), 0)):
        code, error = probes().call_slot(getattr(table, name), *arguments)
        assert (code, type(error)) == (-1, ValueError)
