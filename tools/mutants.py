"""Shows that the operators' differential test fails without any one condition of the guard.

Run it on the stand-in for CUDA or on a GPU, since one condition is about devices.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .cxx import ROOT

_GUARD = re.compile(r'(// Guard "([^"]+)".*\n\s*)(?=if \()')
# One build serves all mutants: a variable names the condition to leave out.
_SWITCH = r'\1if (std::strcmp(std::getenv("MUTANT"), "\2") != 0) '
_COPIED = ("csrc", "_torch_dlpack_ext", "torch_dlpack_ext", "tests", "tools")


def plant_switches(copy: Path) -> list[str]:
    for name in _COPIED:
        shutil.copytree(ROOT / name, copy / name)
    shutil.copy(ROOT / "pyproject.toml", copy)
    conditions = []
    for source in sorted(copy.glob("csrc/operator/*")):
        text = source.read_text()
        conditions += [name for _, name in _GUARD.findall(text)]
        source.write_text(_GUARD.sub(_SWITCH, text))
    return conditions


def first_failure(copy: Path, condition: str) -> str | None:
    command = [sys.executable, "-m", "pytest", "-qx", "tests/operators/test_differential.py"]
    variables = os.environ | {"MUTANT": condition}
    result = subprocess.run(command, cwd=copy, env=variables, capture_output=True, text=True)
    failed = re.findall(r"^FAILED \S+::(.*?)(?: - |$)", result.stdout, re.MULTILINE)
    if result.returncode != 0 and not failed:
        raise SystemExit(result.stdout + result.stderr)
    return failed[0] if failed else None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.mutants", description=__doc__)
    parser.add_argument("conditions", nargs="*", help="default: all")
    chosen = parser.parse_args().conditions
    with tempfile.TemporaryDirectory() as folder:
        conditions = plant_switches(Path(folder))
        if failure := first_failure(Path(folder), "none"):
            raise SystemExit(f"error: {failure} fails with the whole guard")
        survivors = 0
        for condition in chosen or conditions:
            failure = first_failure(Path(folder), condition)
            survivors += failure is None
            print(f"without {condition!r}: {failure or 'NO TEST FAILS'}", flush=True)
    return survivors > 0


if __name__ == "__main__":
    sys.exit(main())
