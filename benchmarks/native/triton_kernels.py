"""Triton kernels for launches.py. Triton reads annotations, so only constants have one."""

# mypy: ignore-errors

import triton
import triton.language as tl

SCALE = tl.constexpr(2)


@triton.jit
def small(x, out, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) * SCALE, at < count)


# fmt: off
@triton.jit
def large(
    q, k, v, out, lse, bias, pages, lengths,
    rows, columns, q_row, q_head, k_row, k_head, v_row,
    v_head, out_row, out_head, scale, cap, mask,
    CAUSAL: tl.constexpr, DTYPE: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr,
):
    tl.store(out, (tl.load(q) * scale).to(DTYPE))
# fmt: on
