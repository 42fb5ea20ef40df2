"""Without a GIL, threads that race for a capsule still consume it once."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from support import FREE_THREADED, capsule_of
from tools import cxx
from torch_dlpack_ext import from_dlpack, to_dlpack
from torch_dlpack_ext.conformance._raw import Foreign

pytestmark = pytest.mark.skipif(not FREE_THREADED, reason="the GIL rules the race out")


def count_wins(consume, capsules, line_up=lambda: None):
    def race():
        won = 0
        for capsule in capsules:
            line_up()
            try:
                consume(capsule)
            except ValueError:
                continue
            won += 1
        return won

    with ThreadPoolExecutor(4) as pool:
        racers = [pool.submit(race) for _ in range(4)]
    return sum(racer.result() for racer in racers)


def test_from_dlpack():
    source = torch.arange(3)
    assert count_wins(from_dlpack, [to_dlpack(source) for _ in range(20_000)]) == 20_000


@pytest.mark.parametrize("locks", [True, False], ids=["sound", "planted fault"])
def test_the_kit_with_a_pause_at_the_worst_moment(locks, tmp_path):
    header = shutil.copytree(cxx.KIT / "dlx", tmp_path / "dlx") / "python/capsule.h"
    text, moment = header.read_text(), "  const char* name = given !="
    lock = "const detail::ObjectLock lock(capsule);"
    assert moment in text and lock in text
    text = text.replace(moment, f"usleep(30000);{moment}").replace(lock, lock * locks)
    # Reading the pointer checks the name again, so it comes before the pause.
    pointer = "  void* managed = PyCapsule_GetPointer(capsule, given);\n"
    header.write_text(text.replace(pointer, "").replace("usleep(", f"{pointer}usleep("))
    flags = [f"-I{tmp_path}", *cxx.kit_flags(), "-O0"]
    axpb = cxx.module(cxx.ROOT / "examples/kit/axpb.cpp", flags).axpb
    assert not sys._is_gil_enabled()
    wins = count_wins(
        lambda x: axpb(1, x, 0), [capsule_of(Foreign()) for _ in range(10)], Barrier(4).wait
    )
    assert (wins == 10) == locks
