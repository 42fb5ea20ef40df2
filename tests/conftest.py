import os
import sys

# The usual is_available(), which tvm-ffi calls on import, makes CUDA unusable after a fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# Inductor's vector code takes minutes to compile, and is not what is tested.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
# Inductor hashes its precompiled headers with the openssl program, which a machine may lack.
os.environ["TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"] = "0"
# A graph from an earlier run would hide a change of the way in which we trace.
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
# Conda's torch 2.5 and 2.6 look for Inductor's headers there.
os.environ.setdefault("CONDA_PREFIX", sys.prefix)

import pytest
import torch
import torch._dynamo  # takes a second, which each forked test with a mode would spend

import torch_dlpack_ext
from tools import cxx
from torch_dlpack_ext.conformance._raw import Table

# Tests are forked, which a running thread pool would not survive.
torch.set_num_threads(1)

if sys.platform != "linux":
    # These rest on fork, shell scripts, file modes or GCC throughout.
    collect_ignore = ["cuda", "differential", "kit", "loader", "stress"]
    cxx.build = lambda *_, **__: pytest.skip("compiles a helper for Linux", allow_module_level=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux")


def pytest_sessionstart():
    state = torch_dlpack_ext.status()
    if not state.active and "TORCH_DLPACK_EXT_DISABLE" not in os.environ:
        pytest.exit(f"our table is not attached: {state.reason}; {state.remedy}", 1)


@pytest.fixture(autouse=True)
def _renew_thread_pool():
    """After a fork, autograd's threads would race to do this, and can abort."""
    torch.set_num_threads(1)


@pytest.fixture
def table():
    return Table.of(torch.Tensor)


@pytest.fixture(params=["borrow", "export"])
def slot(request, table):
    """Either export slot, giving an Outcome whose value is the DLTensor."""

    def call(obj):
        outcome = getattr(table, request.param)(obj)
        if request.param == "export" and outcome.code == 0:
            outcome.value = outcome.value.tensor
        return outcome

    return call
