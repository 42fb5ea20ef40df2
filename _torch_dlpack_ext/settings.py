"""Environment variables, and the folders that the package uses."""

import os
import sys
from pathlib import Path

PACKAGE_DIR = Path(__file__).absolute().parent
BUNDLED_DIR = PACKAGE_DIR / "lib"
# Inside the package once installed; beside it in a checkout.
SOURCE_DIR = (
    PACKAGE_DIR / "csrc" if (PACKAGE_DIR / "csrc").is_dir() else PACKAGE_DIR.parent / "csrc"
)

BUILD_COMMAND = "python -m torch_dlpack_ext build"
# Old files with this prefix are deleted from the cache, which may be any folder of the user's.
SCRATCH_PREFIX = ".torch_dlpack_ext-scratch-"


def is_set(switch: str) -> bool:
    return os.environ.get(f"TORCH_DLPACK_EXT_{switch}") == "1"


def package_library_dirs() -> list[Path]:
    """A clone in the working folder hides the package installed from it, but not its library."""
    if SOURCE_DIR.parent == PACKAGE_DIR:
        return [BUNDLED_DIR]
    sites = [str(entry) for entry in sys.path if str(entry).endswith("-packages")]
    installed = [Path(site, PACKAGE_DIR.name, BUNDLED_DIR.name) for site in sites]
    return [BUNDLED_DIR, *filter(os.path.isdir, installed)]


def cache_dir() -> Path | None:
    """None where neither a variable nor a home folder names one."""
    folder = os.environ.get("TORCH_DLPACK_EXT_CACHE_DIR")
    if folder:
        return Path(os.path.expanduser(folder)).absolute()
    if sys.platform == "win32":
        variable, default = "LOCALAPPDATA", "~/AppData/Local"
    elif sys.platform == "darwin":
        variable, default = "XDG_CACHE_HOME", "~/Library/Caches"
    else:
        variable, default = "XDG_CACHE_HOME", "~/.cache"
    for base in (os.environ.get(variable, ""), os.path.expanduser(default)):
        if os.path.isabs(base):
            return Path(base, "torch_dlpack_ext")
    return None
