"""Real work: a model whose autograd.Function calls a tvm-ffi kernel."""

import sys

import pytest

from support import multiply_add_path, run
from tools import cxx

pytestmark = pytest.mark.once
SCRIPT = cxx.ROOT / "tests/support/train.py"


@pytest.mark.parametrize(
    "mode",
    [
        "eager",
        pytest.param("compile", marks=pytest.mark.slow),
        pytest.param("ddp", marks=pytest.mark.slow),
    ],
)
def test_results_equal_those_without_the_add_on(mode):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *([*launcher, "--nproc-per-node=2"] if mode == "ddp" else [])]
    ours, stock = (
        run(
            *command, SCRIPT, mode, multiply_add_path(), TORCH_DLPACK_EXT_DISABLE=off
        ).stdout.split()
        for off in "01"
    )
    assert (ours[0], stock[0]) == ("torch_dlpack_ext", "torch")
    assert ours[1:] == stock[1:]
    assert float(ours[-1]) < float(ours[1]) / 2
