"""A tvm-ffi function that does nothing, called as kernel libraries call theirs."""

import collections
from typing import Any

import torch

import torch_dlpack_ext

from .conversions import with_methods
from .slots import HAS_OWN_TABLE, PEER
from .timing import Row, Timer, compare, on_stock_torch, statement

Pair = collections.namedtuple("Pair", "left right")
# A letter for each argument; see `value_for`. The floors are over torch's table and the add-on.
SIGNATURES = {
    "three tensors": ("TTT", 2.6, 1.8),
    "FlashInfer's norm": ("TTTFB", 2.6, 1.8),
    "quack's norm": ("TTNNTNNNF", 2.35, 1.65),
    "FlashAttention-4's forward, with a named tuple": ("TTTTTFNNNNNNNNNUNN", 2, 1.6),
    "a paged attention's 28 arguments": ("T" * 12 + "N" * 4 + "I" * 8 + "FFFA", 2.6, 1.8),
}
OTHERS = {
    "no arguments": ("", 1.2),
    "a list of three tensors, a string and a dtype": ("LSD", 2),
    "50 arguments": ("TTIFN" * 10, 2.4),
    "a list of 1,000 ints": ("M", 1.2),
}


def value_for(letter: str, device: str) -> object:
    import tvm_ffi

    tensors = [torch.empty(2, 3, 4, device=device) for _ in range(3)]
    values: dict[str, object] = {"T": tensors[0], "N": None, "I": 128, "F": 1e-6, "B": True}
    values |= {"A": tvm_ffi.Array(range(10)), "U": Pair(tensors[0], None), "D": torch.bfloat16}
    return (values | {"S": "NHD", "L": tensors, "M": [*range(1000)], "Y": b"bytes"})[letter]


def call(letters: str, device: str = "cpu", function: str = "testing.nop") -> Timer:
    import tvm_ffi

    names: dict[str, Any] = {f"a{at}": value_for(it, device) for at, it in enumerate(letters)}
    calls = 200 if "M" in letters else 3000
    return statement(f"f({', '.join(names)})", calls, f=tvm_ffi.get_global_func(function), **names)


def versus(name: str, floor: float, *arguments: str) -> Row:
    return compare(name, call(*arguments), on_stock_torch(call, *arguments), floor)


def run_on_cuda(floor: float) -> list[Row]:
    return [versus(name, floor, letters, "cuda") for name, (letters, *_) in SIGNATURES.items()]


def run() -> dict[str, list[Row]]:
    rows = [
        versus(name, floors[not HAS_OWN_TABLE], letters)
        for name, (letters, *floors) in SIGNATURES.items()
    ]
    if not HAS_OWN_TABLE:
        return {f"A bare call, against {PEER}": rows}
    rows += [versus(name, floor, letters) for name, (letters, floor) in OTHERS.items()]
    for result, letter, floor in (
        ("a tensor", "T", 1.5),
        ("a list", "L", 1.15),
        ("an object", "A", 0.7),
    ):
        rows.append(versus(f"that returns {result}", floor, letter, "cpu", "testing.echo"))
    declined = call("TTTY")
    ours, alone = with_methods(True, declined), with_methods(False, declined)
    left = compare("three tensors and bytes", ours, alone, 1 / 1.06)
    torch_dlpack_ext.install(force=True)
    return {
        f"A bare call, against {PEER}": rows,
        "A call that we leave to tvm-ffi, against the same with our table alone": [left],
    }
