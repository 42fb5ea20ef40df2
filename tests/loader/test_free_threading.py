"""Python without a GIL."""

import pytest

from support import FREE_THREADED, run_python


@pytest.mark.skipif(not FREE_THREADED, reason="has a GIL")
def test_importing_leaves_the_gil_off():
    code = """
        import sys, torch_dlpack_ext
        print(torch_dlpack_ext.install(protocol=True).active, sys._is_gil_enabled())
    """
    assert run_python(code, PYTHON_GIL=None).stdout == "True False\n"
