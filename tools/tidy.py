"""Runs clang-tidy on all C++: the library as one unit, as it is built, and each other file."""

import concurrent.futures
import os
import re
import subprocess
import sys
from pathlib import Path

from _torch_dlpack_ext.compile import unity_source

from . import cxx


def tidy(source: Path) -> int:
    flags = [flag for flag in cxx.torch_flags() if not flag.startswith(("-L", "-l"))]
    flags += [f"-I{cxx.ROOT / 'csrc'}", "-Wall", "-Wextra"]
    flags += [f"-isystem{cxx.package_dir('nanobind') / 'include'}"]
    if re.search("<tvm/ffi/|<dlx/tvm_ffi.h>|<dlx/libtorch.h>", source.read_text()):
        flags += [flag for flag in cxx.tvm_ffi_flags() if flag.startswith("-isystem")]
        flags += ["-include", "dlpack/dlpack.h"]  # as the CMake target dlx::libtorch does
    if source.parent.name == "cuda_standin":
        flags += [f"-isystem{next(cxx.ROOT.glob('.envs/cuda/lib/*/*/nvidia/cu13/include'))}"]
    # The path analysis takes most of the time, and is for what users run.
    checks = "-clang-analyzer-*" if source.parent.name in ("native", "cuda_standin") else ""
    if source.name == "fuzz.cpp":  # libFuzzer's header comes with the compiler
        resources = subprocess.check_output(["clang++", "-print-resource-dir"], text=True)
        flags += [f"-idirafter{resources.strip()}/include"]
    command = [str(Path(sys.executable).with_name("clang-tidy")), "--quiet", f"--checks={checks}"]
    result = subprocess.run([*command, str(source), "--", *flags], capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode


def main() -> int:
    # By this name the static analyser knows to enter the included .cpp files.
    library = cxx.ROOT / "build/UnifiedSource.cpp"
    library.parent.mkdir(exist_ok=True)
    library.write_text(unity_source("key").replace('.cpp"', '.cpp"  // NOLINT'))
    patterns = (
        "csrc/checker/*.cpp",
        "benchmarks/native/*.cpp",
        "examples/*/*.cpp",
        "tests/*/*.cpp",
    )
    sources = [library, *(path for pattern in patterns for path in cxx.ROOT.glob(pattern))]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = sum(code != 0 for code in pool.map(tidy, sources))
    print(f"clang-tidy: {failures} of {len(sources)} units have findings")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
