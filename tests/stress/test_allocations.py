"""Counts each slot's allocations, and makes each of them fail in turn."""

import json
import sys

import pytest

from support import FORCE_ATEN, FREE_THREADED, NATIVE, SANITIZED, run
from tools import cxx

pytestmark = [
    pytest.mark.contract,
    pytest.mark.skipif(SANITIZED or sys.platform != "linux", reason="replaces glibc's malloc"),
    pytest.mark.skipif(FREE_THREADED, reason="this Python cannot be made to use malloc"),
]
REPEATS = 40


def attempts():
    """Needs the shim preloaded. Per case: allocations, then an entry for each failure."""
    import ctypes

    import torch

    from torch_dlpack_ext.conformance._raw import DLTensor, Foreign, Table

    table, attempt = Table.of(torch.Tensor), ctypes.PyDLL(None).attempt
    attempt.argtypes = (
        ctypes.c_void_p,
        ctypes.c_char,
        ctypes.c_void_p,
        ctypes.c_long,
        ctypes.c_void_p,
    )
    small, deep = torch.ones(2, 3, 4), torch.ones((1,) * 20)
    borrowed = torch.frombuffer(bytearray(8), dtype=torch.uint8)
    foreign, deep_foreign, prototype = Foreign(), Foreign((1,) * 20), DLTensor.make((1,) * 20)
    cases = {
        "borrow": (b"b", id(small), None),
        "export": (b"e", id(small), None),
        "deep export": (b"e", id(deep), None),
        "foreign export": (b"e", id(borrowed), None),
        "import": (b"i", ctypes.addressof(foreign.managed), foreign),
        "deep import": (b"i", ctypes.addressof(deep_foreign.managed), deep_foreign),
        "round trip": (b"r", id(deep), None),
        "allocate": (b"a", ctypes.addressof(prototype), None),
    }

    if FORCE_ATEN:  # ATen's fromDLPack allocates inside a noexcept function
        del cases["import"], cases["deep import"], cases["round trip"]

    def repeat(kind, argument, source, fail_at):
        out, unfreed, before = (ctypes.c_long * 4)(), 0, source.deleted if source else 0
        for _ in range(REPEATS):
            attempt(ctypes.addressof(table), kind, argument, fail_at, out)
            unfreed += out[3]
        deleted = source.deleted - before if source else None
        return {
            "code": out[0],
            "error": out[1],
            "count": out[2],
            "unfreed": unfreed,
            "deleted": deleted,
        }

    results = {}
    for name, case in cases.items():
        repeat(*case, -1)  # fills the pool and the table of pins
        whole = repeat(*case, -1)
        results[name] = [whole, *(repeat(*case, at) for at in range(whole["count"]))]
    print(json.dumps(results))


def test_counts_and_failures():
    preloaded = {"LD_PRELOAD": cxx.shared(NATIVE / "malloc_shim.cpp"), "PYTHONMALLOC": "malloc"}
    results = json.loads(run(sys.executable, __file__, **preloaded).stdout)
    counts = {name: runs[0]["count"] for name, runs in results.items()}
    if not FORCE_ATEN:
        assert counts["borrow"] == counts["export"] == counts["foreign export"] == 0
        assert counts["deep export"] == 1
        assert counts["import"] >= 3
    for name, (whole, *failures) in results.items():
        assert (whole["code"], whole["error"]) == (0, 0), name
        assert whole["deleted"] in (None, REPEATS), name
        for failed in failures:
            assert (failed["code"], failed["error"], failed["deleted"] or 0) == (-1, 1, 0), name
        # Caches fill once; a leak or a double free would show in every repeat.
        for each in (whole, *failures):
            assert abs(each["unfreed"]) < REPEATS / 2, (name, failures)


if __name__ == "__main__":
    attempts()
