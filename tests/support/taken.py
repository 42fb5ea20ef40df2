"""Whether a call of a tvm-ffi function is made by us, and whether it differs from tvm-ffi's."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

from _torch_dlpack_ext import library


def is_taken(function, *arguments):
    """`function` may also be a wrapper that calls one. The call is really made."""
    verdicts = []

    def observe(inner, values):
        verdicts.append(True)
        return library.loaded.try_tvm_ffi_call(lambda: verdicts.append(False), inner, values)

    library.loaded.observe_tvm_ffi_calls(observe)
    try:
        function(*arguments)
    finally:
        library.loaded.observe_tvm_ffi_calls(None)
    return bool(verdicts) and all(verdicts)


def assert_bare_calls_are_as_on_stock_torch(**variables):
    from support import STOCK_OWNER, run, run_python

    def observe(switches):
        return json.loads(run(sys.executable, "-m", "support.bare_calls", **switches).stdout)

    # This also builds the kernels, before two processes want them.
    check = "import support, torch_dlpack_ext as us; support.probe_kernels(); print(us.status())"
    assert "tvm_ffi=None" in run_python(check, **variables).stdout
    # Where torch has no table, the peer is tvm-ffi's own call through ours.
    off = {"TORCH_DLPACK_EXT_DISABLE": 1} if STOCK_OWNER else {"TORCH_DLPACK_EXT_PROTOCOL": 0}
    with ThreadPoolExecutor() as pool:
        stock, ours = pool.map(observe, [variables | off, variables])
    for part, expected in stock.items():
        for at, pair in enumerate(zip(ours[part], expected, strict=True)):
            assert pair[0] == pair[1], f"{part}, number {at}: {pair}"
    return ours
