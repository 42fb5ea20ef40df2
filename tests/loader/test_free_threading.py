"""Python without a GIL."""

import concurrent.futures

import pytest
import torch

from support import FREE_THREADED, run_python
from torch_dlpack_ext import from_dlpack, to_dlpack


@pytest.mark.skipif(not FREE_THREADED, reason="has a GIL")
def test_importing_leaves_the_gil_off():
    code = """
        import sys, torch_dlpack_ext
        print(torch_dlpack_ext.install(protocol=True).active, sys._is_gil_enabled())
    """
    assert run_python(code).stdout == "True False\n"


def test_threads_that_race_for_capsules_consume_each_once():
    source = torch.arange(3)
    capsules = [to_dlpack(source) for _ in range(20_000)]

    def consume():
        won = 0
        for capsule in capsules:
            try:
                won += from_dlpack(capsule).tolist() == [0, 1, 2]
            except ValueError:
                continue
        return won

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        racers = [pool.submit(consume) for _ in range(4)]
    assert sum(racer.result() for racer in racers) == len(capsules)
