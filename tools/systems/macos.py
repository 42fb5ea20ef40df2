"""Compiles and links the library for macOS on Arm, against that system's torch. It cannot run."""

import subprocess

from ..cxx import ROOT
from .environments import MACOS, MACOS_SITE, PYTHON_VERSION, require, run
from .units import PROBES, include_flags, write_units

OUT = ROOT / "build/macos"
TORCH = MACOS_SITE / "torch"
CLANG = ["clang++-19", "--target=arm64-apple-macos14", "-isysroot", MACOS / "sdk"]
COMPILE = [
    *("-std=c++20", "-fvisibility=hidden", "-Wall", "-Werror", "-nostdinc++"),
    f"-isystem{MACOS / 'include/c++/v1'}",
    *include_flags(TORCH, MACOS / f"include/python{PYTHON_VERSION}"),
    # These make up for an SDK that is not Apple's whole one.
    *("-D_LIBCPP_DISABLE_AVAILABILITY", "-DINFINITY=__builtin_inff()", '-DNAN=__builtin_nanf("")'),
]
LINK = ["-bundle", "-fuse-ld=lld", f"-L{MACOS / 'lib'}", f"-L{TORCH / 'lib'}"]
LINK += ["-lc10", "-ltorch_cpu", "-ltorch_python", "-undefined", "dynamic_lookup"]


def main() -> None:
    require("clang++-19", "ld64.lld-19", "llvm-nm-19")
    for name, sources in {"_native.so": write_units(OUT), "_probes.so": [PROBES]}.items():
        run(*CLANG, *COMPILE, *sources, *LINK, "-o", OUT / name)
        # As in a real build, the linker leaves what it cannot find to be looked up at run time.
        listing = subprocess.check_output(["llvm-nm-19", "-mu", OUT / name], text=True)
        left = [line.split()[-4] for line in listing.splitlines() if "dynamically looked" in line]
        if missing := [symbol for symbol in left if not symbol.startswith(("_Py", "__Py"))]:
            raise SystemExit(f"error: no library on macOS has {', '.join(missing)}")
        print(f"{name} links for macOS, and leaves only Python's {len(left)} symbols open")


if __name__ == "__main__":
    main()
