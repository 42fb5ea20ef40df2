"""Runs the kit's C++ tests under the sanitisers."""

import re

import pytest

from support import NATIVE, run, run_python
from support.extras import require_header
from tools import cxx

pytestmark = pytest.mark.once
STRICT = ["-O0", "-g1", "-Wall", "-Wextra", "-Werror", "-fno-sanitize-recover=all"]
MEMORY = [*STRICT, "-fsanitize=address,undefined"]


@pytest.fixture(autouse=True)
def _doctest():
    require_header("doctest/doctest.h")


def run_sanitized(program):
    return run(*cxx.sanitized_command(program), LD_PRELOAD=None, ASAN_OPTIONS=None)


def assert_ran(result, least):
    """Doctest also succeeds where it finds no test."""
    assert int(re.search(r"assertions: *(\d+)", result.stdout)[1]) >= least
    assert "SUCCESS" in result.stdout


def test_core():
    assert_ran(run_sanitized(cxx.build([NATIVE / "kit_core.cpp"], [*cxx.kit_flags(), *MEMORY])), 70)


def test_python_side():
    module = cxx.shared(NATIVE / "kit_python.cpp", [*cxx.kit_flags(), *MEMORY])
    code = f"from tools import cxx; exit(cxx.load_module('kit_python', '{module}').exit_code)"
    assert_ran(run_python(code, **cxx.sanitizer_environment()), 70)


def test_the_pin_and_the_pool_across_threads():
    flags = [*cxx.kit_flags(), *STRICT, "-O1", "-fsanitize=thread"]
    assert_ran(run_sanitized(cxx.build([NATIVE / "own_threads.cpp"], flags)), 2)
