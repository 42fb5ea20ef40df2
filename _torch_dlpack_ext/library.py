"""The process's one library: from the package, else from the cache, else built."""

from __future__ import annotations

import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from . import fingerprint, settings, store

if TYPE_CHECKING:
    from ._native import Native


class UnavailableError(RuntimeError):
    """The library cannot be had."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        problem = f"torch_dlpack_ext has no library for this torch: {self.cause}"
        return f"{problem}. To fix it, {self.remedy}."


loaded: Native | None = None
# From the latest attempt: what each place held, and why none served.
searched: dict[Path, str] = {}
failure: UnavailableError | None = None

lock = threading.RLock()


def _renew_lock() -> None:
    global lock
    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def _look_in(folder: Path, faults: list[str]) -> Native | None:
    try:
        present = store.libraries_in(folder)
    except OSError as error:
        searched[folder] = "no such folder" if isinstance(error, FileNotFoundError) else str(error)
        return None
    key = fingerprint.key()
    others = sorted({path.name.partition("-")[0] for path in present})
    searched[folder] = f"only other builds ({', '.join(others)})" if others else "no library"
    for path in present:
        if path.name.startswith(f"{key}."):
            try:
                native = store.load(path, key)
            except store.UnusableLibraryError as fault:
                searched[folder] = str(fault)
                faults.append(str(fault))
            else:
                searched[folder] = f"found {path.name}"
                return native
    return None


def _search(faults: list[str]) -> Native | None:
    searched.clear()
    for folder in (*settings.package_library_dirs(), settings.cache_dir()):
        if folder is not None and (native := _look_in(folder, faults)):
            return native
    return None


def torch_release() -> tuple[int, ...]:
    import torch

    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def _search_or_build(build: bool, retry: bool) -> Native:
    import torch

    if torch_release() < (2, 4):
        raise UnavailableError(
            f"torch {torch.__version__} is too old", "install torch 2.4 or later"
        )
    faults: list[str] = []
    if native := _search(faults):
        return native
    cause = (
        faults[0]
        if faults
        else f"none has been built for torch {torch.__version__} from this version of the package"
    )
    if not retry and settings.is_set("NO_BUILD"):
        cause += ", and TORCH_DLPACK_EXT_NO_BUILD=1 forbids a build"
    elif build:
        from .build import build_once

        return build_once(lambda: _search([]), retry=retry)
    raise UnavailableError(cause, f"run `{settings.BUILD_COMMAND}`")


def obtain(*, build: bool = True, retry: bool = False) -> Native:
    """`retry` is the user's own order to build: it overrides NO_BUILD and a recorded failure."""
    global loaded, failure
    # Before the lock, which the hook takes inside another thread's import of torch.
    import torch  # noqa: F401

    with lock:
        if loaded is None:
            try:
                try:
                    loaded = _search_or_build(build, retry)
                except OSError as error:
                    raise UnavailableError(str(error), "reinstall torch_dlpack_ext") from error
            except UnavailableError as error:
                failure = error
                raise
            failure = None
        return loaded
