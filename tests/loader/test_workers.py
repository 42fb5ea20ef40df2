"""Worker processes and pickling."""

import copy
import pickle
import sys

import pytest
import torch

import torch_dlpack_ext
from support import echo, run

LOADING = """
import sys, torch, torch_dlpack_ext

class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.convert = torch_dlpack_ext.from_dlpack

    def __getitem__(self, index):
        assert torch_dlpack_ext.status().active
        return self.convert(torch.full((2,), index).numpy())

if __name__ == "__main__":
    torch_dlpack_ext.install(protocol=True)
    options = {"num_workers": 1, "multiprocessing_context": sys.argv[1], "sampler": range(3)}
    batches = torch.utils.data.DataLoader(Samples(), batch_size=None, **options)
    print([torch_dlpack_ext.from_dlpack(batch).tolist() for batch in batches])
"""


@pytest.mark.once
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader(method, tmp_path):
    (tmp_path / "load.py").write_text(LOADING)
    assert run(sys.executable, tmp_path / "load.py", method).stdout == "[[0, 0], [1, 1], [2, 2]]\n"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_pickling(clone):
    state = torch_dlpack_ext.install(protocol=True)
    imported = torch_dlpack_ext.from_dlpack(torch.arange(3).numpy())
    for tensor in (imported, echo(torch.arange(3)), torch.nn.Parameter(torch.arange(3.0))):
        assert (type(clone(tensor)), clone(tensor).tolist()) == (type(tensor), [0, 1, 2])
    assert clone(state) == state
    assert clone(torch_dlpack_ext.to_dlpack) is torch_dlpack_ext.to_dlpack
