"""A bare call that we make differs from tvm-ffi's own only in its speed."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tvm_ffi

from _torch_dlpack_ext.tvm_ffi_calls import KNOWN_RELEASES
from support import SANITIZED, probe_kernels, run_python, same_storage, search_path
from support.extras import release
from support.taken import assert_bare_calls_are_as_on_stock_torch, is_taken
from torch_dlpack_ext.conformance._raw import resident_bytes

OLDER = [f"0.1.{patch}.*" for _, _, patch in sorted(KNOWN_RELEASES)[:-1]]
if os.environ.get("TVM_FFI_RELEASES") != "all":
    del OLDER[1:]
NOTHING, ECHO = map(tvm_ffi.get_global_func, ("testing.nop", "testing.echo"))
NOTHING(torch.ones(1))  # the first call may be tvm-ffi's own


@pytest.mark.parametrize("version", [*(pytest.param(v, marks=pytest.mark.once) for v in OLDER), ""])
def test_against_stock_torch(version):
    folders = [release(f"apache-tvm-ffi=={version}")] if version else []
    found = assert_bare_calls_are_as_on_stock_torch(PYTHONPATH=search_path(*folders))
    assert len(found["arguments"]) > 100


def test_the_usual_arguments_are_taken():
    from support.bare_calls import TAKEN

    assert [value for value in TAKEN if not is_taken(NOTHING, value)] == []
    assert not any(is_taken(NOTHING, value) for value in (b"bytes", {}, [np.ones(1)]))


@pytest.mark.parametrize("rank", [1, 7])
@pytest.mark.parametrize("change", ["resize_", "set_", "unsqueeze_"])
def test_a_callback_may_change_the_tensor(change, rank):
    def callback(tensor):
        getattr(source, change)(*{"resize_": [1 << 22], "set_": [], "unsqueeze_": [0]}[change])
        _litter = [torch.zeros(1 << 18) for _ in range(4)]
        return tensor.shape, float(np.from_dlpack(tensor).sum())

    shape = (1,) * (rank - 1) + (1 << 18,)
    source = torch.ones(shape)
    assert [*tvm_ffi.convert(callback)(source)] == [shape, 1 << 18]


def test_a_write_does_not_reach_a_lazy_clones_sibling():
    lazy = torch._lazy_clone(sibling := torch.ones(2))
    assert is_taken(tvm_ffi.convert(lambda out: np.from_dlpack(out) is None), lazy)
    assert not same_storage(lazy, sibling)


@pytest.mark.skipif(SANITIZED, reason="too slow")
def test_threads_errors_and_a_million_calls_leak_nothing():
    def work(calls):
        for _ in range(calls // 100):
            for _ in range(100):
                NOTHING(x, [x], "a text on the heap")
            ECHO([x, ECHO(x)])
            with pytest.raises(ValueError):
                probe_kernels().fail(x, "ValueError")
            with pytest.raises(UnicodeError):
                NOTHING(x, [x, "a text on the heap"], "\ud800")

    def measure(calls):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, [10_000] * 4))
        work(calls)
        gc.collect()
        return resident_bytes(), sys.getrefcount(x)

    x = torch.ones(2)
    before, after = measure(10_000), measure(1_000_000)
    assert after[0] - before[0] < 4 << 20 and after[1] == before[1]


@pytest.mark.skipif(SANITIZED, reason="it keeps freed memory")
def test_a_thread_leaves_nothing_behind():
    def after_threads(threads):
        for _ in range(threads):
            with ThreadPoolExecutor(1) as thread:
                thread.submit(NOTHING, [x] * 300)
        return resident_bytes()

    x = torch.ones(1)
    before = after_threads(100)
    assert after_threads(500) - before < 4 << 20


def test_python_may_end_while_daemon_threads_call():
    code = """
        import threading, time, torch, torch_dlpack_ext, tvm_ffi
        function, x = tvm_ffi.get_global_func("testing.nop"), torch.ones(2)
        def work():
            while True:
                function(x, [x], "a text on the heap")
        for _ in range(4):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.2)
    """
    assert run_python(code).stderr == ""
