import sys
from pathlib import Path

import pytest

from support import SANITIZED, run


@pytest.mark.contract
@pytest.mark.skipif(SANITIZED, reason="the sanitiser's allocator does not survive a threaded fork")
def test_threads_and_forks_for_a_moment():
    assert int(run(sys.executable, Path(__file__).with_name("soak.py"), 1.5).stdout.split()[0]) > 0
