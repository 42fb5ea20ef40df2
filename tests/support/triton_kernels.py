"""Triton kernels of each kind, and a record of all that a program can notice of their launches."""

import contextlib
import ctypes
import sys
import types

import triton
import triton.language as tl

from tools import standin

SCALE = tl.constexpr(2)


def make_kernels():
    """New functions, which have launched nothing yet."""

    @triton.jit
    def scale(x, out, count, BLOCK: tl.constexpr = 16):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, at < count) * SCALE, at < count)

    @triton.jit
    def takes(out, value=None, CONSTANT: tl.constexpr = None):
        tl.device_assert(tl.program_id(0) < 8, "this is compiled only with the debug switch")
        tl.store(out, 1)

    @triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["out"])
    def loose(out, count, wide: tl.int64 = 0, half: tl.float16 = 0.5):
        tl.store(out, count + wide + half)

    @triton.jit
    def double(x):
        return 2 * x

    @triton.jit
    def triple(x):
        return 3 * x

    @triton.jit
    def applies(out, FUNCTION: tl.constexpr):
        tl.store(out, FUNCTION(tl.load(out)))

    @triton.jit
    def describes(x, rows):
        tiles = tl.make_tensor_descriptor(x, [rows, 16], [16, 1], [8, 16])
        tiles.store([0, 0], tiles.load([0, 0]) + 1)

    @triton.jit
    def described(tiles):
        tiles.store([0, 0], tiles.load([0, 0]) + 1)

    def tuned(*configs, kernel=scale, key="count"):
        def bench(launch, quantiles):
            launch()
            return [-next(turns)] * 3  # the last one wins, or the first one for the next key

        turns = iter([1, 2, 2, 1] * 1000)
        return triton.autotune([*configs], key=[key], do_bench=bench)(kernel)

    def note_hook(arguments):
        events.append(sorted(arguments))

    events, small, large = [], triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32}, 2)
    tunes, fixed = tuned(small, large), tuned(large)
    optional = tuned(triton.Config({}, 2), triton.Config({}, 8), kernel=takes, key="CONSTANT")
    seen = {}  # each compiled kernel, by the order in which the launches return them
    hooked = tuned(triton.Config({"BLOCK": 16}, pre_hook=note_hook))
    guesses = triton.heuristics({"BLOCK": lambda given: 16 << (given["count"] > 16)})(scale)
    return types.SimpleNamespace(**locals())


def take_launches(goes_on=True):
    take = ctypes.CDLL(None).standin_take_launches
    take.restype = ctypes.c_char_p
    return take(goes_on).decode().splitlines()


@contextlib.contextmanager
def counting_tritons_launches():
    """Gives a list with an item for each time that Triton's own JITFunction.run begins."""

    def note(frame, event, _):
        if event == "call" and frame.f_code is own:
            runs.append(None)

    runs, own = [], triton.JITFunction.run.__code__
    sys.setprofile(note)
    try:
        yield runs
    finally:
        sys.setprofile(None)


def record(kernels, step):
    """What `step(kernels)` gives, sends to the driver and tells its hooks, and if we made it."""
    assert standin.is_active()
    take_launches()
    with counting_tritons_launches() as runs:
        try:
            result = step(kernels)
            if hasattr(result, "hash"):  # two of Triton's keys may lead to one binary
                result = result.hash, kernels.seen.setdefault(result, len(kernels.seen))
        except Exception as error:
            result = type(error), str(error)
    launches, events, kernels.events[:] = take_launches(False), [*kernels.events], []
    chosen = str(getattr(kernels.tunes, "best_config", None)), getattr(kernels.tunes, "nargs", None)
    return (result, launches, events, chosen[0], chosen[1] is None), bool(launches) and not runs
