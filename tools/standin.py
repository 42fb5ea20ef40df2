"""Runs Python on the stand-in for CUDA: `python -m tools.standin ARGUMENTS...`.

The interpreter needs a CUDA 13 build of torch and nvidia-cuda-crt, whose wheels bring CUDA's
headers.
"""

import os
import sys
import sysconfig
from pathlib import Path

from . import cxx

SOURCES = sorted(cxx.ROOT.glob("tests/cuda_standin/*.cpp"))
# The hardware's libraries, which torch opens by name, and which Triton links to.
NAMES = ("libcuda.so.1", "libnvidia-ml.so.1", "libcuda.so")


def is_active() -> bool:
    return "standin" in os.environ.get("LD_PRELOAD", "")


def environment() -> dict[str, str]:
    headers = Path(sysconfig.get_path("purelib"), "nvidia/cu13/include")
    library = cxx.shared(SOURCES[0], ["-std=c++17", f"-isystem{headers}"], SOURCES[1:])
    folder = library.with_suffix(".standin")
    folder.mkdir(exist_ok=True)
    for name in NAMES:
        if not (folder / name).exists():
            (folder / name).symlink_to(library)
    search_path = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    return {
        "LD_PRELOAD": str(folder / NAMES[0]),
        "LD_LIBRARY_PATH": os.pathsep.join(search_path),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_CACHE_DIR": str(cxx.ROOT / "build/triton"),
    }


if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | environment())
