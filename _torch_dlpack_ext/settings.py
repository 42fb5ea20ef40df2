"""Environment variables, and the folders that the package uses."""

import os
import sys
from pathlib import Path

PACKAGE_DIR = Path(__file__).absolute().parent
BUNDLED_DIR = PACKAGE_DIR / "lib"
# Where our PyInstaller hook puts the library of the torch that it freezes.
FROZEN_DIR = BUNDLED_DIR / "frozen"
# An install that builds no library leaves this log in BUNDLED_DIR, and a record beside it.
INSTALL_LOG = "install.log"
# Written by the install, so that the hook opens one file in place of every source.
DIGEST_FILE = PACKAGE_DIR / "sources.sha256"
IS_INSTALLED = DIGEST_FILE.exists() or (PACKAGE_DIR / "csrc").is_dir()
# Inside the package once installed; beside it in a checkout.
SOURCE_DIR = (PACKAGE_DIR if IS_INSTALLED else PACKAGE_DIR.parent) / "csrc"

_PREFIX = "TORCH_DLPACK_EXT_"
_SWITCHES = ("CHECK_OPS", "DISABLE", "FORCE_ATEN", "NO_BUILD", "PROTOCOL")
_ON = ("1", "true", "t", "yes", "y", "on")
_OFF = ("0", "false", "f", "no", "n", "off", "")


def _value(switch: str) -> str:
    return os.environ.get(_PREFIX + switch, "").strip().lower()


def is_set(switch: str) -> bool:
    return _value(switch) in _ON


def choice(switch: str) -> bool | None:
    """None where the user has set it neither on nor off."""
    value = _value(switch)
    return value in _ON if value and value in (*_ON, *_OFF) else None


def spelling(switch: str) -> str:
    """NAME=VALUE, as the user set it."""
    return f"{_PREFIX}{switch}={os.environ.get(_PREFIX + switch, '')}"


def unreadable_switches() -> list[str]:
    """A message for each switch whose value is neither on nor off."""
    return [
        f"{spelling(switch)!r} is neither on nor off, so it is ignored; set it to 1 or 0"
        for switch in _SWITCHES
        if _value(switch) not in (*_ON, *_OFF)
    ]


def user_tag() -> str:
    """Part of each name in the cache: in a shared folder, only its owner may replace a file."""
    return "user" if sys.platform == "win32" else f"user{os.geteuid()}"


def build_log(cache: Path, key: str) -> Path:
    """The build's lock and the record of its failure differ from it in the suffix."""
    return cache / f"{key}.{user_tag()}.log"


def package_library_dirs() -> list[Path]:
    """A clone in the working folder hides the package installed from it, but not its library."""
    if IS_INSTALLED:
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
