"""Builds a wheel with libraries into dist/, or tries the newest one there without a compiler."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from .cxx import ROOT

DIST = ROOT / "dist"
# The user's torch has loaded these before our library, so the wheel must not bring copies.
TORCH_LIBRARIES = ("libc10*.so", "libtorch*.so")
USER_PROGRAM = ROOT / "tests/packaging/wheel_user.py"
COMPILE_KERNEL = """
from tools import cxx
print(cxx.shared(cxx.ROOT / "examples/tvm_ffi_kernel/kernel.cpp", cxx.tvm_ffi_flags()))
"""


def run(*command: object, cwd: Path = ROOT, **variables: str) -> None:
    if subprocess.call(list(map(str, command)), cwd=cwd, env=os.environ | variables) != 0:
        raise SystemExit(f"error: {' '.join(map(str, command))} failed; see above")


def libraries_in(wheel: Path) -> dict[str, int]:
    """The checksum of each."""
    with zipfile.ZipFile(wheel) as archive:
        return {
            file.filename: file.CRC
            for file in archive.infolist()
            if file.filename.endswith((".so", ".pyd"))
        }


def with_manylinux_tag(wheel: Path) -> Path:
    """auditwheel gives the oldest tag whose rules all the libraries keep."""
    folder = wheel.parent / "tagged"
    options = [f"--wheel-dir={folder}", *(f"--exclude={name}" for name in TORCH_LIBRARIES)]
    with_patchelf = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run(sys.executable, "-m", "auditwheel", "repair", *options, wheel, PATH=with_patchelf)
    (tagged,) = folder.iterdir()
    if libraries_in(tagged) != libraries_in(wheel):
        raise SystemExit(
            "error: a library needs more than torch and the system's runtime, so auditwheel "
            "changed it and its checksum is void; build with the system's Python and compiler"
        )
    return tagged


def build(sources: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = ["--wheel", "--outdir", folder]
        run(sys.executable, "-m", "build", *options, TORCH_DLPACK_EXT_BUILD_FOR=sources)
        (wheel,) = Path(folder).iterdir()
        DIST.mkdir(exist_ok=True)
        wheel = Path(
            shutil.copy(with_manylinux_tag(wheel) if sys.platform == "linux" else wheel, DIST)
        )
    print(f"{wheel}: {wheel.stat().st_size} bytes, with", *libraries_in(wheel), sep="\n  ")


def try_with(python: str, wheel: Path) -> None:
    """The interpreter needs torch and tvm-ffi. The wheel goes into a folder of its own."""
    python = os.path.abspath(shutil.which(os.path.expanduser(python)) or python)
    kernel = subprocess.check_output([python, "-c", COMPILE_KERNEL], cwd=ROOT, text=True).strip()
    with tempfile.TemporaryDirectory() as site:
        options = ["--quiet", "--no-deps", "--no-cache", "--python", python, "--target", site]
        run(sys.executable, "-m", "uv", "pip", "install", *options, wheel)
        bare = {"PATH": site, "CXX": "", "TORCH_DLPACK_EXT_CACHE_DIR": f"{site}/cache"}
        run(python, USER_PROGRAM, kernel, site, cwd=Path(site), PYTHONPATH=site, **bare)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.release", description=__doc__)
    parser.add_argument("action", choices=("build", "try"))
    parser.add_argument("paths", help="interpreters, separated as in PATH; to build, folders too")
    arguments = parser.parse_args()
    if arguments.action == "build":
        build(arguments.paths)
    elif wheels := sorted(DIST.glob("*.whl"), key=os.path.getmtime):
        for python in arguments.paths.split(os.pathsep):
            try_with(python, wheels[-1])
    else:
        parser.error("dist/ has no wheel; run `make wheel` first")


if __name__ == "__main__":
    main()
