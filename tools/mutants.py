"""Shows that a test fails without any one condition of the direct route, or of a Triton launch.

A comment `// Guard "name"` marks each statement to leave out. Run it on the stand-in for CUDA.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .cxx import ROOT

_GUARD = re.compile(r'(// Guard "([^"]+)".*\n\s*)')
# One build serves all mutants: a variable names the condition to leave out.
_SWITCH = r'\1if (std::strcmp(std::getenv("MUTANT"), "\2") != 0) '
_COPIED = ("csrc", "_torch_dlpack_ext", "torch_dlpack_ext", "tests", "tools")
_TESTS = {"operator": "tests/operators/test_routes.py", "triton": "tests/cuda/test_triton.py"}


def plant_switches(copy: Path) -> dict[str, str]:
    """Returns the file of tests for each condition."""
    for name in _COPIED:
        shutil.copytree(ROOT / name, copy / name)
    shutil.copy(ROOT / "pyproject.toml", copy)
    conditions: dict[str, str] = {}
    for folder, tests in _TESTS.items():
        for source in sorted(copy.glob(f"csrc/{folder}/**/*.*")):
            text = source.read_text()
            conditions |= {name: tests for _, name in _GUARD.findall(text)}
            source.write_text(_GUARD.sub(_SWITCH, text))
    return conditions


def first_failure(copy: Path, condition: str, *options: str) -> str | None:
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *options]
    variables = os.environ | {"MUTANT": condition, "PYTHONPATH": str(copy)}
    result = subprocess.run(command, cwd=copy, env=variables, capture_output=True, text=True)
    failed = re.findall(r"^FAILED \S+::(.*?)(?: - |$)", result.stdout, re.MULTILINE)
    if result.returncode not in (0, 5) and not failed:  # 5: no test was selected
        raise SystemExit(result.stdout + result.stderr)
    return failed[0] if failed else None


def catch(copy: Path, condition: str, tests: str) -> str | None:
    """A test that is named after the condition is the likeliest, so it runs first."""
    words = [word for word in re.findall(r"\w+", condition) if len(word) > 3]
    for likely in (" and ".join(words), " or ".join(words), ""):
        if failure := first_failure(copy, condition, tests, "-k", likely):
            return failure
    return None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.mutants", description=__doc__)
    parser.add_argument("conditions", nargs="*", help="default: all")
    chosen = parser.parse_args().conditions
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        copy = Path(folder)
        planted = plant_switches(copy)
        if failure := first_failure(copy, "none", "-n2", *_TESTS.values()):
            raise SystemExit(f"error: {failure} fails with every condition in place")
        survivors, conditions = 0, chosen or planted
        failures = pool.map(
            lambda condition: catch(copy, condition, planted[condition]), conditions
        )
        for condition, failure in zip(conditions, failures, strict=True):
            survivors += failure is None
            print(f"without {condition!r}: {failure or 'NO TEST FAILS'}", flush=True)
    return survivors > 0


if __name__ == "__main__":
    sys.exit(main())
