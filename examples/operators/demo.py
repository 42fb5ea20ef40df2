"""Times one kernel bare, and as an operator in three ways."""

import statistics
import timeit

import torch
from kernel_operators import kernels
from torch import Tensor

from torch_dlpack_ext import custom_op

SCHEMA = "(Tensor(a!) out, Tensor x, Tensor weight, float eps) -> ()"
rmsnorm = kernels().rmsnorm

ours = custom_op("demo::ours", rmsnorm, mutates_args=("out",), schema=SCHEMA)

library = torch.library.Library("demo", "FRAGMENT")
library.define(f"defined{SCHEMA}")
library.impl("defined", rmsnorm, "CPU")


@torch.library.custom_op("demo::torchs", mutates_args=("out",))
def torchs(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    rmsnorm(out, x, weight, eps)


WAYS = {
    "bare, which torch cannot see": rmsnorm,
    "torch_dlpack_ext.custom_op": ours,
    "Library.define and impl": torch.ops.demo.defined.default,
    "torch.library.custom_op": torchs,
}
x, weight, timers = torch.randn(2, 8), torch.randn(8), []
for way in WAYS.values():
    way(out := torch.zeros(2, 8), x, weight, 1e-6)
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, [8], weight, 1e-6))
    timers.append(timeit.Timer("way(out, x, weight, 1e-6)", globals=globals().copy()))

rounds = [[timer.timeit(1000) * 1e6 for timer in timers] for _ in range(40)]
print("One RMSNorm kernel, called four ways:")
for name, times in zip(WAYS, zip(*rounds, strict=True), strict=True):
    print(f"{name + ':':31}{statistics.median(times):6.0f} ns per call")
