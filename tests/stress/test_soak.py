import sys
from pathlib import Path

import pytest

from support import SANITIZED, run

pytestmark = pytest.mark.skipif(SANITIZED, reason="its allocator does not survive a threaded fork")
SOAK = [sys.executable, Path(__file__).with_name("soak.py"), 1.5]


@pytest.mark.contract
def test_threads_and_forks_for_a_moment():
    assert "memory grew" in run(*SOAK).stdout


@pytest.mark.once
def test_the_soak_finds_a_planted_leak():
    assert "AssertionError: memory leaks" in run(*SOAK, "--leak", check=False).stderr
