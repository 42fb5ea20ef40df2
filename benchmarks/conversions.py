"""The Python-level conversions and native methods, against stock torch and NumPy."""

import numpy as np
import torch

import torch_dlpack_ext

from .timing import Row, Timer, compare, statement


def with_methods(native: bool, timer: Timer) -> Timer:
    def run_timer() -> float:
        torch_dlpack_ext.uninstall()
        torch_dlpack_ext.install(force=True, protocol=native)
        return timer()

    return run_timer


def run() -> dict[str, list[Row]]:
    from tvm_ffi.core import DLTensorTestWrapper, from_dlpack

    array = np.ones((2, 3, 4), np.float32)
    names = {
        "np": np,
        "torch": torch,
        "ours": torch_dlpack_ext.from_dlpack,
        "a": array,
        "t": torch.ones(2, 3, 4),
        "w": DLTensorTestWrapper(from_dlpack(array)),
    }
    versioned = "__dlpack__(max_version=(1, 0))" if torch.__version__ >= "2.9" else "__dlpack__()"

    def versus(name: str, ours: str, peer: str, floor: float) -> Row:
        mine, theirs = (statement(code, 5000, **names) for code in (ours, peer))
        return compare(name, with_methods(True, mine), with_methods(False, theirs), floor)

    stock = [
        versus("`from_dlpack(ndarray)`", "ours(a)", "torch.from_dlpack(a)", 2.45),
        versus("`from_dlpack(tensor)`, which has a table", "ours(t)", "torch.from_dlpack(t)", 12),
        versus("`from_dlpack(x)`, tvm-ffi's table", "ours(w)", "torch.from_dlpack(w)", 4),
        versus(f"`t.{versioned}`", f"t.{versioned}", f"t.{versioned}", 15.5),
        versus("`t.__dlpack_device__()`", "t.__dlpack_device__()", "t.__dlpack_device__()", 17),
        versus("`np.from_dlpack(t)`", "np.from_dlpack(t)", "np.from_dlpack(t)", 8),
    ]
    bridges = [
        versus(
            "`from_dlpack(ndarray)` / `torch.from_numpy`", "ours(a)", "torch.from_numpy(a)", 1.2
        ),
        versus("`np.from_dlpack(t)` / `t.numpy()`", "np.from_dlpack(t)", "t.numpy()", 2.5),
        versus("`t.__dlpack__` / `ndarray.__dlpack__`", f"t.{versioned}", f"a.{versioned}", 0.56),
    ]
    torch_dlpack_ext.uninstall()
    torch_dlpack_ext.install(force=True)
    return {
        f"Python calls, against stock torch {torch.__version__}": stock,
        "Python calls, against the fastest other route": bridges,
    }
