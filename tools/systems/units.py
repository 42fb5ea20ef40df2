"""The library's translation units, written out as the real build writes them."""

from pathlib import Path

from _torch_dlpack_ext import compile as build
from _torch_dlpack_ext.settings import SOURCE_DIR

PROBES = SOURCE_DIR / "checker/probes.cpp"


def write_units(folder: Path, first: str = "") -> list[Path]:
    """Each begins with the text `first`."""
    folder.mkdir(parents=True, exist_ok=True)
    units = build.units(with_operators=True)
    for name, sources in units.items():
        (folder / name).write_text(first + build.unity_source("key", sources))
    return [folder / name for name in units]


def include_flags(torch: Path, python_headers: Path) -> list[str]:
    theirs = (torch / "include", torch / "include/torch/csrc/api/include", python_headers)
    return [f"-I{SOURCE_DIR}", f"-I{SOURCE_DIR / 'include'}", *(f"-isystem{f}" for f in theirs)]
