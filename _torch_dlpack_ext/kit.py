"""Where the C++ kit lies. A build may ask in an environment that has no torch."""

import importlib.util
import shlex
import sys
import sysconfig
from pathlib import Path

from . import settings


def include_dir() -> Path:
    folder = settings.SOURCE_DIR / "include"
    if not folder.is_dir():
        raise FileNotFoundError(
            f"the kit's headers are not in {folder}; install torch_dlpack_ext again, with pip"
        )
    return folder


def _include_flags() -> str:
    """With torch's copy of dlpack.h if there is one. Conda moves torch's headers to the prefix."""
    roots = [Path(sys.base_prefix), Path(sys.base_prefix, "Library")]
    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        roots.insert(0, Path(torch.origin).parent)
    folders = [include_dir(), Path(sysconfig.get_path("include"))]
    folders += [root / "include" for root in roots if (root / "include/ATen/dlpack.h").exists()][:1]
    return shlex.join(f"-I{folder}" for folder in folders)


def run_command(name: str) -> int:
    """`includes` or `cmakedir`. Returns the exit code."""
    try:
        print(_include_flags() if name == "includes" else include_dir().with_name("cmake"))
    except FileNotFoundError as error:
        print(error, file=sys.stderr)
        return 1
    return 0
