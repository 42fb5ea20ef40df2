"""Runs tvm-ffi's own Python tests with us and without, and fails where an outcome differs."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

from .cxx import ROOT

VERSION = metadata.version("apache-tvm-ffi")
FOLDER = ROOT / "build/tvm-ffi-sdist"
# Our package comes second, so that we make tvm-ffi's calls from the first test on.
RUN = """
import os, sys, pytest, tvm_ffi, torch_dlpack_ext
is_ours = torch_dlpack_ext.status().tvm_ffi is None
assert is_ours == (os.environ["TORCH_DLPACK_EXT_DISABLE"] == "0")
sys.exit(pytest.main(sys.argv[1:]))
"""


def outcomes(source: Path, is_disabled: bool) -> dict[str, str]:
    report = FOLDER / "report.xml"
    report.unlink(missing_ok=True)
    variables = os.environ | {"TORCH_DLPACK_EXT_DISABLE": str(int(is_disabled))}
    options = ["tests/python", "-q", "--tb=no", "--no-summary", f"--junitxml={report}"]
    subprocess.run([sys.executable, "-c", RUN, *options], cwd=source, env=variables)
    return {
        f"{case.get('classname')}::{case.get('name')}": case[0].tag if len(case) else "passed"
        for case in ElementTree.parse(report).iter("testcase")
    }


def main() -> int:
    source = FOLDER / f"apache_tvm_ffi-{VERSION}"
    if not source.exists():
        options = ["--quiet", "--no-deps", "--no-binary=apache-tvm-ffi", f"--dest={FOLDER}"]
        command = [sys.executable, "-m", "pip", "download", *options, f"apache-tvm-ffi=={VERSION}"]
        subprocess.run(command, check=True)
        shutil.unpack_archive(f"{source}.tar.gz", FOLDER)
    stock, ours = outcomes(source, is_disabled=True), outcomes(source, is_disabled=False)
    changed = sorted({name for name, _ in stock.items() ^ ours.items()})
    for name in changed:
        print(f"{name}: {stock.get(name)} without us, {ours.get(name)} with us")
    print(f"{len(changed)} of {len(stock)} outcomes differ")
    return bool(changed) or "passed" not in ours.values()


if __name__ == "__main__":
    sys.exit(main())
