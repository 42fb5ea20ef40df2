"""Compiles every source for Windows, and checks that its torch exports all that they use.

Clang compiles for Microsoft's ABI, with MinGW's headers in place of Microsoft's. The objects cannot
run, but they ask for torch's symbols by the names that MSVC would. Those names tell a class from a
struct, so this also checks the declarations that csrc/ repeats by hand.
"""

import re
import subprocess
from pathlib import Path

from ..cxx import ROOT
from .environments import MINGW, WINDOWS, WINDOWS_SITE, require, run
from .units import PROBES, include_flags, write_units

OUT = ROOT / "build/windows"
TORCH = WINDOWS_SITE / "torch"
TORCHS_SYMBOL = re.compile(r"@(c10|at|torch|caffe2)@@|THP")
FIRST = """
// Its macros, such as `interface` and `small`, must break none of our names.
#include <windows.h>
// Torch's branch for MSVC is also its branch for the iPhone, which this compiler can take.
#include <c10/core/DispatchKeySet.h>
#define C10_IPHONE
#include <c10/core/impl/LocalDispatchKeySet.h>
#undef C10_IPHONE
"""


def compile_flags() -> list[str]:
    gcc_headers = subprocess.check_output([MINGW, "-print-file-name=include"], text=True).strip()
    return [
        *("--target=x86_64-pc-windows-msvc", "-std=c++20", "-DNDEBUG", "-DNOMINMAX"),
        *("-Wall", "-Werror"),
        # To MinGW's headers, the compiler must look like GCC.
        *("-fno-ms-compatibility", "-fno-ms-extensions", "-fms-compatibility-version=0"),
        *("-fno-delayed-template-parsing", "-fthreadsafe-statics", "-fgnuc-version=12"),
        *("-D__MINGW32__", "-D__MINGW64__", "-D__MSVCRT__", "-D__declspec(x)=__attribute__((x))"),
        "-D_GLIBCXX_USE_CXX11_ABI=0",  # gives std::string the name that it has with MSVC
        "-nostdlibinc",
        f"-isystem{gcc_headers}/c++",
        f"-isystem{gcc_headers}/c++/x86_64-w64-mingw32",
        "-idirafter/usr/x86_64-w64-mingw32/include",
        *include_flags(TORCH, WINDOWS / "include"),
    ]


def used_symbols(obj: Path) -> set[str]:
    listing = subprocess.check_output(["x86_64-w64-mingw32-nm", "-uj", obj], text=True)
    # std::array is a struct (U) in MinGW's headers, and a class (V) in Microsoft's.
    names = listing.replace("U?$array@", "V?$array@").split()
    # Left out: our own, and the guards of static variables, which Clang and MSVC spell differently.
    theirs = (name for name in names if not re.search(r"@torch_dlpack_ext@@|\$TSS", name))
    return {name.removeprefix("__imp_") for name in theirs}


def exported_symbols(library: Path) -> set[str]:
    """An import library has each name as text, behind a prefix."""
    return {name.decode() for name in re.findall(rb"__imp_([!-~]+)\0", library.read_bytes())}


def main() -> None:
    require("clang++", MINGW)
    used = set()
    for source in (*write_units(OUT, FIRST), PROBES):
        obj = OUT / f"{source.stem}.obj"
        run("clang++", *compile_flags(), "-c", source, "-o", obj)
        used |= set(filter(TORCHS_SYMBOL.search, used_symbols(obj)))
    libraries = (TORCH / f"lib/{name}.lib" for name in ("c10", "torch_cpu", "torch_python"))
    if missing := used.difference(*map(exported_symbols, libraries)):
        raise SystemExit("\n  ".join(["error: Windows' torch does not export", *sorted(missing)]))
    print(f"every source compiles for Windows, whose torch exports the {len(used)} symbols used")


if __name__ == "__main__":
    main()
