"""Runs the tests on each torch minor, in an environment of its own under .envs/."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from .cxx import ROOT

# The Python for each of conda-forge's CPU builds. The other minors are PyPI's, on this Python.
CONDA_PYTHONS = {
    "2.4": "3.10",
    "2.5": "3.11",
    "2.6": "3.12",
    "2.7": "3.13",
    "2.8": "3.12",
    "2.9": "3.11",
    "2.10": "3.14",
    "2.12": "3.11",
    "2.13": "3.11",
    "2.14": "3.13",
}
# A name that ends in "t" is PyPI's build on conda-forge's Python without a GIL.
FREE_THREADED = ["python=3.14", "python-freethreading"]
MINORS = [f"2.{minor}" for minor in range(4, 17)] + ["2.14t"]
UV = [sys.executable, "-m", "uv"]


def run(*command: object, **variables: str) -> None:
    subprocess.run(list(map(str, command)), check=True, cwd=ROOT, env=os.environ | variables)


def environment(minor: str, from_pypi: bool) -> Path:
    """Its interpreter. PyPI's builds for Linux include CUDA, and take gigabytes each."""
    from_pypi = from_pypi or minor not in CONDA_PYTHONS or not shutil.which("micromamba")
    prefix = ROOT / ".envs" / (f"{minor}-pypi" if from_pypi else minor)
    python, ready = prefix / "bin/python", prefix / "ready"
    requirements = ROOT / "requirements/test.txt"
    if ready.exists() and ready.read_bytes() == requirements.read_bytes():
        return python
    shutil.rmtree(prefix, ignore_errors=True)
    # NumPy and setuptools are not pinned, since no one release fits every Python and torch.
    install = [*UV, "pip", "install", "--quiet", "--compile-bytecode", "--python", python]
    if minor.endswith("t"):
        run("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *FREE_THREADED)
        run(*install, f"torch=={minor[:-1]}.*", "numpy")
    elif from_pypi:
        run(*UV, "venv", "--quiet", "--python", sys.executable, prefix)
        run(*install, f"torch=={minor}.*", "numpy")
    else:
        packages = [f"pytorch={minor}.*=cpu*", f"python={CONDA_PYTHONS[minor]}", "numpy"]
        run("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages)
        for program in prefix.glob("bin/torch_shm_manager"):
            program.chmod(0o755)  # conda-forge's 2.14 comes without the permission to run it
    run(*install, "-r", requirements, "pip", "setuptools")
    run(*install, "--no-deps", "--editable", ROOT, TORCH_DLPACK_EXT_NO_BUILD="1")
    shutil.copy(requirements, ready)
    return python


def prepare(minor: str, from_pypi: bool) -> Path:
    python = environment(minor, from_pypi)
    run(python, "-m", "torch_dlpack_ext", "build")
    return python


def test(python: Path) -> None:
    pytest = [python, "-m", "pytest", "-q", "-n2", "-m"]
    # Importing a module that does not say that it is safe would turn the GIL back on.
    no_gil = {"PYTHON_GIL": "0"} if "t-" in python.parent.parent.name else {}
    run(*pytest, "not once and not slow", **no_gil, DIFFERENTIAL_STEP="3")
    run(*pytest, "contract and not once", **no_gil, TORCH_DLPACK_EXT_FORCE_ATEN="1")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.matrix", description=__doc__)
    parser.add_argument("minors", nargs="*", default=MINORS, help="such as 2.9; default: all")
    parser.add_argument("--pypi", action="store_true", help="even where conda-forge has a build")
    parser.add_argument("--no-test", action="store_true", help="only install and build")
    arguments = parser.parse_args()
    if arguments.no_test:
        for minor in arguments.minors:
            prepare(minor, arguments.pypi)
        return 0
    results = []
    for minor in arguments.minors:
        start, verdict = time.monotonic(), "passed"
        try:
            test(prepare(minor, arguments.pypi))
        except subprocess.CalledProcessError as error:
            verdict = f"FAILED: {error}"
        results.append(f"torch {minor} after {time.monotonic() - start:.0f} s: {verdict}")
    print("\n".join(results))
    return any("FAILED" in line for line in results)


if __name__ == "__main__":
    sys.exit(main())
