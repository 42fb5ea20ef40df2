"""Builds and runs the kit's C++ tests under the sanitisers."""

import pytest

from support import NATIVE, run, run_python
from tools import cxx

pytestmark = pytest.mark.once
STRICT = ["-O0", "-g1", "-Wall", "-Wextra", "-Werror", "-fno-sanitize-recover=all"]
MEMORY = [*STRICT, "-fsanitize=address,undefined"]


def run_sanitized(program):
    return run(*cxx.sanitized_command(program), LD_PRELOAD=None, ASAN_OPTIONS=None)


def test_core():
    program = cxx.build([NATIVE / "kit_core.cpp"], [*cxx.kit_flags(), *MEMORY])
    assert int(run_sanitized(program).stdout) > 70


def test_python_side():
    module = cxx.shared(NATIVE / "kit_python.cpp", [*cxx.kit_flags(), *MEMORY])
    code = f"from tools import cxx; print(cxx.load_module('kit_python', '{module}').passed)"
    assert int(run_python(code, **cxx.sanitizer_environment()).stdout) > 70


def test_blocks_across_threads():
    sources = [NATIVE / "kit_threads.cpp", cxx.ROOT / "csrc/torch/block_pool.cpp"]
    program = cxx.build(sources, [*cxx.kit_flags(), *STRICT, "-O1", "-fsanitize=thread"])
    assert run_sanitized(program).stderr == ""
