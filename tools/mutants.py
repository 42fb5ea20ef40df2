"""Shows that the operators' tests fail without any one condition of the direct route.

Run it on the stand-in for CUDA or on a GPU, since one condition is about devices.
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

_GUARD = re.compile(r'(// Guard "([^"]+)".*\n\s*)(?=if \()')
# One build serves all mutants: a variable names the condition to leave out.
_SWITCH = r'\1if (std::strcmp(std::getenv("MUTANT"), "\2") != 0) '
_COPIED = ("csrc", "_torch_dlpack_ext", "torch_dlpack_ext", "tests", "tools")
_TESTS = "tests/operators/test_routes.py"


def plant_switches(copy: Path) -> list[str]:
    for name in _COPIED:
        shutil.copytree(ROOT / name, copy / name)
    shutil.copy(ROOT / "pyproject.toml", copy)
    conditions = []
    for source in sorted(copy.glob("csrc/operator/**/*.*")):
        text = source.read_text()
        found = [name for _, name in _GUARD.findall(text)]
        if len(found) != text.count('// Guard "'):
            raise SystemExit(f"error: a Guard comment in {source.name} is not followed by `if (`")
        conditions += found
        source.write_text(_GUARD.sub(_SWITCH, text))
    return conditions


def first_failure(copy: Path, condition: str, *options: str) -> str | None:
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", _TESTS, *options]
    variables = os.environ | {"MUTANT": condition, "PYTHONPATH": str(copy)}
    result = subprocess.run(command, cwd=copy, env=variables, capture_output=True, text=True)
    failed = re.findall(r"^FAILED \S+::(.*?)(?: - |$)", result.stdout, re.MULTILINE)
    if result.returncode not in (0, 5) and not failed:  # 5: no test was selected
        raise SystemExit(result.stdout + result.stderr)
    return failed[0] if failed else None


def catch(copy: Path, condition: str) -> str | None:
    """A test that is named after the condition is the likeliest, so it runs first."""
    likely = " or ".join(word for word in condition.split() if len(word) > 3)
    return first_failure(copy, condition, "-k", likely) or first_failure(copy, condition)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.mutants", description=__doc__)
    parser.add_argument("conditions", nargs="*", help="default: all")
    chosen = parser.parse_args().conditions
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        copy = Path(folder)
        planted = plant_switches(copy)
        if failure := first_failure(copy, "none"):
            raise SystemExit(f"error: {failure} fails with every condition in place")
        survivors, conditions = 0, chosen or planted
        failures = pool.map(lambda condition: catch(copy, condition), conditions)
        for condition, failure in zip(conditions, failures, strict=True):
            survivors += failure is None
            print(f"without {condition!r}: {failure or 'NO TEST FAILS'}", flush=True)
    return survivors > 0


if __name__ == "__main__":
    sys.exit(main())
