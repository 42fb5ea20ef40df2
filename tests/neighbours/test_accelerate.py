"""Real libraries with operators of their own give the same results with accelerate()."""

import json
import sys

import pytest
import torch

from benchmarks.workloads import WORKLOADS
from support import run
from torch_dlpack_ext import accelerate, profile

EXACTLY = {"atol": 0, "rtol": 0}
GENERATING = """
import torch
from benchmarks.llama import small_llama
from benchmarks.workloads import quantized
model = quantized(small_llama(layers=3, hidden=64), "int8")
print(model.generate(torch.arange(8)[None], max_new_tokens=20, do_sample=False).tolist())
"""


def direct_calls(function):
    with profile() as result:
        function()
    summary = json.loads(result.to_json())
    assert summary["setting"] is None  # nothing is left to gain
    return sum(row["calls"] * row["direct_share"] for row in summary["operators"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_step_is_the_same_eagerly_and_compiled(name):
    def compiled_core():
        torch.compiler.reset()
        return torch.compile(workload.core)(*workload.arguments)

    workload = WORKLOADS[name]()
    expected = workload.step(), compiled_core()
    with accelerate(workload.namespaces) as handle:
        torch.testing.assert_close((workload.step(), compiled_core()), expected, **EXACTLY)
        assert direct_calls(workload.step) >= 3 and len(handle.taken) >= 3


def test_the_forces_gradient_is_the_same():
    def gradient():
        positions = workload.arguments[0].clone().requires_grad_()
        energies, _ = workload.core(positions, *workload.arguments[1:])
        return torch.autograd.grad(energies.sum(), positions)

    workload = WORKLOADS["nvalchemi's neighbour list and forces"]()
    expected = gradient()
    with accelerate(workload.namespaces):
        torch.testing.assert_close(gradient(), expected, **EXACTLY)
    assert expected[0].abs().sum() > 0


def test_from_the_profile_to_the_same_tokens(tmp_path):
    (script := tmp_path / "generate.py").write_text(GENERATING)
    command = [sys.executable, "-m", "torch_dlpack_ext", "profile", script]
    tokens, *_, setting = run(*command).stdout.splitlines()
    assert setting == "TORCH_DLPACK_EXT_ACCELERATE=bitsandbytes"
    variable = dict([setting.split("=")])
    assert run(sys.executable, script, **variable).stdout.splitlines() == [tokens]
    assert "accelerate is on, and sped up" in run(*command, **variable).stdout.splitlines()[-1]
