"""Builds the library for aarch64 and runs tests on it, with a real aarch64 torch under qemu-user.

Python, torch and the library are emulated. The compiler is a cross compiler, and runs natively.
Arguments go to pytest in place of the usual selection.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from .cxx import ROOT

PREFIX = ROOT / ".envs" / "arm"
PYTHON = PREFIX / "usr/bin/python"
COMPILER = PREFIX / "cross/c++"
TORCH = "torch==2.9.1"
# The Debian package of each program.
PROGRAMS = {
    "qemu-aarch64": "qemu-user",
    "aarch64-linux-gnu-g++": "g++-aarch64-linux-gnu",
    "mmdebstrap": "mmdebstrap",
}
TESTS = ["tests/table", "tests/conversions", "tests/operators"]


def run(*command: object, **variables: str) -> None:
    if code := subprocess.call(list(map(str, command)), cwd=ROOT, env=os.environ | variables):
        raise SystemExit(code)


def write_script(path: Path, *lines: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text("\n".join(["#!/bin/sh", *lines, ""]))
    path.chmod(0o755)


def write_emulator(script: Path, program: Path) -> None:
    """The host cannot start an aarch64 program by itself, even from an emulated one."""
    root, real = shlex.quote(str(PREFIX)), shlex.quote(str(program))
    write_script(script, f'exec qemu-aarch64 -cpu neoverse-n1 -L {root} -0 "$0" {real} "$@"')


def write_wrappers(interpreter: Path) -> None:
    root = shlex.quote(str(PREFIX))
    # As sys.executable, the script also emulates the Pythons that the tests start.
    write_emulator(PYTHON, interpreter)
    write_script(
        COMPILER,
        # Inductor asks for the native processor, which a cross compiler does not have.
        'for word; do shift; [ "$word" = -march=native ] || set -- "$@" "$word"; done',
        f'exec aarch64-linux-gnu-g++ "$@" -idirafter {root}/usr/include',
    )


def create_environment() -> None:
    shutil.rmtree(PREFIX, ignore_errors=True)
    PREFIX.parent.mkdir(exist_ok=True)
    # This system's own release, whose C++ runtime is the one that the cross compiler links to.
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    packages = "--include=python3,libpython3-dev,libstdc++6,libgomp1"
    run("mmdebstrap", "--quiet", "--variant=extract", "--arch=arm64", packages, release, PREFIX)
    interpreter = (PREFIX / "usr/bin/python3").resolve()
    write_wrappers(interpreter)
    site = PREFIX / "usr/lib/python3/dist-packages"
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--target", site]
    install += ["--python-platform=aarch64-manylinux_2_28", "--compile-bytecode"]
    install += [f"--python-version={interpreter.name.removeprefix('python')}"]
    run(*install, TORCH, "numpy", "setuptools", "-r", ROOT / "requirements/test.txt")
    manager = site / "torch/bin/torch_shm_manager"  # torch starts it to share memory by name
    write_emulator(manager, manager.rename(manager.with_suffix(".aarch64")))
    run(*install, "--no-deps", "--editable", ROOT, TORCH_DLPACK_EXT_NO_BUILD="1")
    run(PYTHON, "-m", "compileall", "-qq", "-j0", PREFIX / "usr/lib" / interpreter.name)


def main() -> None:
    if missing := [package for name, package in PROGRAMS.items() if not shutil.which(name)]:
        raise SystemExit(f"error: this needs Debian, and `apt-get install {' '.join(missing)}`")
    ready, requirements = PREFIX / "ready", ROOT / "requirements/test.txt"
    if not ready.exists() or ready.read_bytes() != requirements.read_bytes():
        create_environment()
        shutil.copy(requirements, ready)
    os.environ.update(CXX=str(COMPILER), PATH=f"{COMPILER.parent}{os.pathsep}{os.environ['PATH']}")
    run(PYTHON, "-m", "torch_dlpack_ext", "build")
    # In one process: qemu 7 aborts when a child of xdist's threaded worker starts a thread.
    pytest = [PYTHON, "-m", "pytest", "-q"]
    if sys.argv[1:]:
        run(*pytest, *sys.argv[1:])
        return
    run(*pytest, "-m", "not once and not slow", *TESTS)
    run(*pytest, "-m", "contract and not once", *TESTS, TORCH_DLPACK_EXT_FORCE_ATEN="1")


if __name__ == "__main__":
    main()
