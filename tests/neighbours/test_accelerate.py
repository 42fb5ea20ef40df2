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


def profile_of(function):
    with profile() as result:
        function()
    return json.loads(result.to_json())


def assert_is_accelerated(step):
    summary = profile_of(step)
    assert summary["setting"] is None  # nothing is left to gain
    rows = summary["operators"]
    if [row["operator"] for row in rows] == ["bitsandbytes::gemv_4bit"]:
        # With AVX512-BF16, NF4 passes a weight whose __torch_function__ must run first.
        assert "Params4bit, with a __torch_function__" in rows[0]["reason"]
    else:
        assert sum(row["calls"] * row["direct_share"] for row in rows) >= 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_step_is_the_same_eagerly_and_compiled(name):
    def compiled_core():
        torch.compiler.reset()
        return torch.compile(workload.core)(*workload.arguments)

    workload = WORKLOADS[name]()
    expected = workload.step(), compiled_core()
    assert profile_of(workload.step)["setting"] is not None
    with accelerate(workload.namespaces) as handle:
        torch.testing.assert_close((workload.step(), compiled_core()), expected, **EXACTLY)
        assert_is_accelerated(workload.step)
        assert len(handle.taken) >= 3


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
