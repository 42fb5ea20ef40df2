"""Looking for the library of one key: in the package, then in the cache."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from . import failure, settings, store

if TYPE_CHECKING:
    from ._native import Native


class Search:
    """One look through all folders, which stops at the first library that loads."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.native: Native | None = None
        self.contents: dict[Path, str] = {}
        self._faults: list[str] = []
        self._bundled, self._cache = settings.package_library_dirs(), settings.cache_dir()
        for folder in (*self._bundled, self._cache):
            if folder is not None and self.native is None:
                self.contents[folder] = self._look_in(folder)

    def _look_in(self, folder: Path) -> str:
        try:
            names = store.libraries_in(folder)
        except OSError as error:
            return "no such folder" if isinstance(error, FileNotFoundError) else str(error)
        others = sorted({name.partition("-")[0] for name in names})
        content = f"only other builds ({', '.join(others)})" if others else "no library"
        for name in names:
            if name.startswith(f"{self.key}."):
                try:
                    self.native = store.load(folder / name, self.key)
                    return f"found {name}"
                except store.UnusableLibraryError as fault:
                    content = str(fault)
                    self._faults.append(content)
        return content

    def explain(self) -> failure.UnavailableError:
        """Why nothing was found, by the latest event that is known."""
        import torch

        if self._cache and (build := failure.recorded(settings.build_log(self._cache, self.key))):
            return build
        if self._faults:
            return failure.UnavailableError(self._faults[0], failure.RUN_BUILD)
        cause = (
            f"none has been built for torch {torch.__version__} from this version of the package"
        )
        for folder in self._bundled:
            if install := failure.recorded(folder / settings.INSTALL_LOG):
                cause += f"; the install built none because {install.cause}"
                return failure.UnavailableError(cause, install.remedy)
        return failure.UnavailableError(cause, failure.RUN_BUILD)
