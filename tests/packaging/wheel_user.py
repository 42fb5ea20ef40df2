"""What `make try-wheel` runs with no compiler: the demo's kernel, bare and as an operator.

The arguments are the compiled kernel and the folder into which the wheel was installed.
"""

import shutil
import sys
from pathlib import Path

import torch

kernel_path, site = sys.argv[1:]
assert not any(map(shutil.which, ("c++", "g++", "clang++")))
assert torch.__version__ < "2.5" or hasattr(torch.Tensor, "__c_dlpack_exchange_api__")

import torch_dlpack_ext  # noqa: E402

# isort: split
import tvm_ffi  # noqa: E402

state = torch_dlpack_ext.status()
assert state.active and Path(state.library).is_relative_to(Path(site, "_torch_dlpack_ext")), state

kernel = tvm_ffi.load_module(kernel_path).multiply_add
schema = "(Tensor a, Tensor b, Tensor c) -> Tensor"
operator = torch_dlpack_ext.custom_op("wheel::multiply_add", kernel, mutates_args=(), schema=schema)
a, b, c = torch.rand(3, 2, 3, 4)
for call in (kernel, operator, torch.ops.wheel.multiply_add):
    torch.testing.assert_close(call(a, b, c), a * b + c)
print(f"torch {torch.__version__}: the kernel and its operator ran on {Path(state.library).name}")
