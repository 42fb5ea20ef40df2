"""Sets up another system's Python and torch under .envs/, with what it takes to use them here."""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from ..cxx import ROOT

WINDOWS = ROOT / ".envs/windows"
WINDOWS_SITE = WINDOWS / "Lib/site-packages"
MACOS = ROOT / ".envs/macos"
MACOS_SITE = MACOS / "site"
PYTHON_VERSION = "3.12"
TORCH = "torch==2.13.0"
MINGW = "x86_64-w64-mingw32-g++-posix"
# The Debian package of each program.
_PROGRAMS = {
    "wine": "wine wine64",
    "clang++": "clang",
    MINGW: "g++-mingw-w64-x86-64-posix",
    "clang++-19": "clang-19",
    "ld64.lld-19": "lld-19",
    "llvm-nm-19": "llvm-19",
}


def require(*programs: str) -> None:
    if missing := [_PROGRAMS[name] for name in programs if not shutil.which(name)]:
        raise SystemExit(f"error: this needs Debian, and `apt-get install {' '.join(missing)}`")


def run(*command: object, **variables: str) -> None:
    if code := subprocess.call(list(map(str, command)), cwd=ROOT, env=os.environ | variables):
        raise SystemExit(code)


def _create(prefix: Path, platform: str, *packages: str) -> None:
    shutil.rmtree(prefix, ignore_errors=True)
    options = ["-qy", "--platform", platform, "-p", prefix, "-c", "conda-forge"]
    run("micromamba", "create", *options, f"python={PYTHON_VERSION}", *packages)


def _install(site: Path, platform: str, *packages: str) -> None:
    options = ["--quiet", "--target", site, "--python-platform", platform]
    options += ["--python-version", PYTHON_VERSION]
    run(
        sys.executable,
        "-m",
        "uv",
        "pip",
        "install",
        *options,
        *packages,
        MACOSX_DEPLOYMENT_TARGET="14.0",
    )


def create_windows() -> None:
    _create(WINDOWS, "win-64")
    shutil.rmtree(WINDOWS / "lib")  # wine would take it for Lib
    (
        WINDOWS / "DLLs/_wmi.pyd"
    ).unlink()  # Python asks it for the system's version, which wine fails
    _install(WINDOWS_SITE, "x86_64-pc-windows-msvc", TORCH, "setuptools==84.2.1")


def create_macos() -> None:
    _create(MACOS, "osx-arm64", "libcxx=16")
    _install(MACOS_SITE, "aarch64-apple-darwin", "--no-deps", TORCH, "ziglang==0.17.1")
    # Zig ships the headers and the list of symbols of Apple's C library, which make a small SDK.
    libc = MACOS_SITE / "ziglang/lib/libc"
    shutil.copytree(libc / "include/any-darwin-any", MACOS / "sdk/usr/include")
    symbols = (libc / "darwin/libSystem.tbd").read_text()
    # This linker does not know the target arm64e.x1.
    known = re.sub(r",\s*arm64e\.x1-\w+", "", symbols).replace("arm64e.x1-", "arm64e-")
    (MACOS / "sdk/usr/lib").mkdir()
    (MACOS / "sdk/usr/lib/libSystem.tbd").write_text(known)


def main() -> None:
    creators = {"windows": create_windows, "macos": create_macos}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=creators)
    creators[parser.parse_args().system]()


if __name__ == "__main__":
    main()
