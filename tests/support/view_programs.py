"""Seeded programs that write to views, with our operators or with torch's own in-place ones."""

import random
import types
from typing import Sequence  # noqa: UP035 (older torches infer no schema from the other)

import torch
from torch import Tensor

from support.operators import define

ROWS, WIDTH = 6, 4
HAS_LISTS = torch.__version__ >= "2.5"
# Each makes the graph's input from a tensor of the shape (4, 2 * ROWS, WIDTH).
INPUTS = {
    "whole": lambda big: big[0, :ROWS].clone(),
    "first": lambda big: big[0, :ROWS],
    "layer": lambda big: big[1, :ROWS],
    "offset": lambda big: big[2, 3 : 3 + ROWS],
    "strided": lambda big: big[1, ::2],
}
# Each is the text of WIDTH contiguous elements in the row `i` of a tensor.
ROW_VIEWS = [
    "{c}[{i}]",
    "{c}[{i}:{i} + 1]",
    "{c}[{i}:][0]",
    "{c}[1:].narrow(0, {i} - 1, 1)",
    "{c}.t()[:, {i}]",
    "{c}.unsqueeze(0)[0, {i}]",
    "{c}[{i} - {c}.shape[0]]",
    "{c}.view(torch.int32)[{i}:{i} + 1]",
    "{c}[{i}].view(torch.int32)",
]
OTHER_VIEWS = ["{c}[1:5, {i} % 4]", "{c}[{i} % 4:{i} % 4 + 2, 1:3]", "{c}[1:5].diagonal()"]


def _like(view, x):
    return x.reshape(view.shape).to(view.dtype)


def put(out: Tensor, x: Tensor) -> None:
    out.copy_(_like(out, x))


def add_and_sum(total: Tensor, x: Tensor, *, times: int = 2) -> Tensor:
    total.add_(_like(total, x * times))
    return x.sum(0, keepdim=True)


def store(x: Tensor, k: Tensor, v: Tensor | None = None) -> None:
    put(k, x)
    if v is not None:
        put(v, x + 1)


def put_each(outs: Sequence[Tensor], x: Tensor) -> None:
    for at, out in enumerate(outs):
        put(out, x + at)


def reverse(out: Tensor, x: Tensor) -> None:
    """Wrong if the two share memory."""
    for at in range(x.shape[-1]):
        out[..., at] = x[..., -1 - at]


def reverse_both(out: Tensor, x: Tensor, y: Tensor) -> None:
    for at in range(x.shape[-1]):
        out[at] = x[-1 - at] + y[at]


def both_signs(low: Tensor, high: Tensor, x: Tensor) -> None:
    low.copy_(-x), high.copy_(x)


def _reverse_into(x, out):
    return out.copy_(x.flip(-1))


def _both_signs_into(x, high):
    return -x, high.copy_(x)


TORCHS = types.SimpleNamespace(
    put=put,
    add_and_sum=add_and_sum,
    store=store,
    put_each=put_each,
    reverse=_reverse_into,
    reverse_both=reverse_both,
    both_signs=_both_signs_into,
)


def our_operators():
    adding = define(add_and_sum, mutates_args=["total"])
    adding.register_fake(lambda total, x, times: x.new_empty(1))
    outputs = {"low": "x", "high": "x"}
    return types.SimpleNamespace(
        put=define(put, mutates_args=["out"]),
        add_and_sum=adding,
        store=define(store, mutates_args=["k", "v"]),
        put_each=define(put_each, mutates_args=["outs"]),
        reverse=define(reverse, mutates_args=["out"], outputs={"out": "x"}),
        reverse_both=define(reverse_both, mutates_args=["out"]),
        both_signs=define(both_signs, mutates_args=[*outputs], outputs=outputs),
    )


def _step(rng):
    base, (i, j, k) = rng.choice(["c", "c", "c", "own"]), rng.sample(range(1, ROWS), 3)
    first, second = (rng.choice(ROW_VIEWS).format(c=base, i=row) for row in (i, j))
    buffer = rng.choice(ROW_VIEWS[:-2]).format(c=base, i=i)
    other = rng.choice(OTHER_VIEWS).format(c=base, i=i)
    x = rng.choice(["x", "x + 1", f"{base}[{k}]"])
    # Torch 2.4 cannot compile an operator that mutates a list.
    several = f"put_each([{first}, {second}], x)" if HAS_LISTS else f"store(x, {second}, {first})"
    return rng.choice(
        [
            f"ops.put({first}, x)",
            f"ops.put({other}, x)",
            f"ops.put({buffer}, {x})",
            f"seen.append(ops.add_and_sum({buffer}, {x}, times=3))",
            f"ops.store(x, {first})",
            f"ops.store(x, {first}, {second})",
            f"ops.store(x, {first}, {rng.choice(['c', 'own'])}[{j}])",
            f"ops.{several}",
            f"out = {buffer}; seen.append(ops.reverse(({x}).view(out.shape), out=out) + 1)",
            f"out = {buffer}; seen.append(ops.both_signs(({x}).view(out.shape), high=out)[0])",
            f"seen.append({base}[{i}] * 2)",
            f"ops.put({base}, {rng.choice(['c', 'own'])} + x)",
            f"y = {buffer}.clone(); seen.append(ops.reverse({buffer}, out=y) + 1)",
            f"y = {buffer}.clone(); ops.put(y, x); seen.append(y + 1)",
        ]
    )


def source_of(seed):
    rng = random.Random(seed)
    own = rng.choice(["c.clone()", "c + 1", "c.flip(0)"])
    steps = [f"own, seen = {own}, []", *(_step(rng) for _ in range(rng.randint(1, 3)))]
    return "\n    ".join(["def program(ops, c, x):", *steps, "return own + 0, *seen"])


def results_of(seed, operators, compiler=lambda program: program):
    """Calls it twice, since a graph also serves an input that starts somewhere else."""
    rng, names, results = random.Random(-seed - 1), {"torch": torch}, []
    exec(source_of(seed), names)
    program, kind = compiler(names["program"]), rng.choice([*INPUTS])
    mode = rng.choice([torch.no_grad, torch.enable_grad, torch.inference_mode])
    for shift in (0, 1):
        with mode():
            big = torch.arange(5.0 * 2 * ROWS * WIDTH).view(5, 2 * ROWS, WIDTH).clone()
            x = torch.arange(WIDTH) + 1000.0
            results += [*program(operators, INPUTS[kind](big[shift:]), x), big]
    return [each.contiguous().view(torch.int32).tolist() for each in results]
