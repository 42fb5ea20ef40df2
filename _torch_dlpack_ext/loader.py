"""The owner of the process's state, which runs the steps: fingerprint, find, build, attach.

No step keeps anything, and none calls another or the loader.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from . import attach, fingerprint, settings, store
from .failure import REINSTALL, RUN_BUILD, UnavailableError
from .find import Search

if TYPE_CHECKING:
    from ._native import Native


def _key() -> str:
    import torch

    if fingerprint.torch_release() < (2, 4):
        raise UnavailableError(
            f"torch {torch.__version__} is too old", "install torch 2.4 or later"
        )
    if not settings.PACKAGE_DIR.is_dir():
        raise UnavailableError(
            f"{settings.PACKAGE_DIR} is not a folder, and from an archive such as a zip file "
            "no library can be loaded or compiled",
            "unpack the archive, or install the package with pip",
        )
    try:
        return fingerprint.key()
    except OSError as error:
        raise UnavailableError(str(error), REINSTALL) from error


def _is_frozen() -> bool:
    """A frozen launcher may also import us from an ordinary environment outside itself."""
    # PyInstaller sets both. A script may set only the folder, to find its files during development.
    app = getattr(sys, "_MEIPASS", None) if getattr(sys, "frozen", False) else None
    return app is not None and settings.PACKAGE_DIR.is_relative_to(app)


def _frozen_library() -> Native:
    """The library that was frozen for this torch. An app may also download another torch."""
    import torch

    try:
        return store.load_unchecked(settings.FROZEN_DIR / store.frozen_name())
    except store.UnusableLibraryError as error:
        raise UnavailableError(
            f"this frozen app has none that works with torch {torch.__version__}, and cannot "
            f"compile one ({error})",
            f"{RUN_BUILD} where the app is made, and freeze it again",
        ) from error


class Loader:
    """Only its methods write its attributes, under `lock`. Hold that to read several at once."""

    def __init__(self) -> None:
        self.loaded: Native | None = None
        # From the latest attempt: what each folder held, and why none served.
        self.searched: dict[Path, str] = {}
        self.failure: UnavailableError | None = None
        self._patches = attach.Patches()
        self._only_converts = self._wants_tvm_ffi = False
        # None until we have met it; then why we cannot call its functions, or "".
        self._tvm_ffi_problem: str | None = None
        self._has_reported_failure = False
        self._renew_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self.lock = threading.RLock()

    def _find(self, key: str) -> Search:
        search = Search(key)
        self.searched = search.contents
        return search

    def _build(self, key: str, retry: bool) -> Native:
        from .build import exclusive_build  # too slow an import for the hook

        with exclusive_build(key) as build:
            # Another process may have built while this one waited.
            if native := self._find(key).native:
                return native
            build.run(retry=retry)
            search = self._find(key)
            if search.native is None:  # it worked in the child, but not in this process
                build.record(error := search.explain())
                raise error
            return search.native

    def _find_or_build(self, build: bool, retry: bool) -> Native:
        if _is_frozen():
            return _frozen_library()
        key = _key()
        search = self._find(key)
        if search.native is not None:
            return search.native
        if not retry and settings.is_set("NO_BUILD"):
            reason = search.explain()
            cause = f"{reason.cause}, and {settings.spelling('NO_BUILD')} forbids a build"
            raise UnavailableError(cause, reason.remedy)
        if not build:
            raise search.explain()
        return self._build(key, retry)

    def obtain(self, *, build: bool = True, retry: bool = False) -> Native:
        """`retry` is the user's own order to build: it overrides NO_BUILD and a past failure."""
        # Before the lock, which the hook takes inside another thread's import of torch.
        import torch  # noqa: F401

        with self.lock:
            if self.loaded is None:
                try:
                    self._only_converts = settings.is_set("DISABLE")
                    self.loaded, self.failure = self._find_or_build(build, retry), None
                except UnavailableError as error:
                    self.failure = error
                    raise
            return self.loaded

    def install(
        self, *, force: bool = False, protocol: bool | None = None, build: bool = True
    ) -> None:
        """Leaves the reason in `failure` if the library is missing or fails to load.

        Where neither `protocol` nor its switch decides, the native methods go with the table.
        """
        if settings.is_set("DISABLE"):
            return
        with contextlib.suppress(UnavailableError):
            self.obtain(build=build)
        with self.lock:
            self._only_converts = False
            has_our_table = attach.replace_table(self._patches, self.loaded, force)
            if protocol is None:
                protocol = settings.choice("PROTOCOL")
            if protocol is not None and not protocol:
                self._patches.undo(attach.PROTOCOL_NAMES)
            elif self.loaded is not None and (protocol or has_our_table):
                attach.replace_methods(self._patches, self.loaded, force)
                attach.replace_to_dlpack(self._patches, self.loaded, force)
            self._wants_tvm_ffi = has_our_table and (protocol is None or bool(protocol))
            if self.loaded is not None and not self._meet_tvm_ffi():
                self.loaded.watch_for_tvm_ffi(self._meet_tvm_ffi)

    def uninstall(self) -> None:
        with self.lock:
            self._patches.undo()
            self._wants_tvm_ffi = False
            self._meet_tvm_ffi()

    def _meet_tvm_ffi(self) -> bool:
        """Takes its calls, or gives them back. False until the program has imported it whole."""
        module, torch, native = sys.modules.get("tvm_ffi"), sys.modules.get("torch"), self.usable
        is_loading = getattr(getattr(module, "__spec__", None), "_initializing", False)
        if module is None or is_loading or torch is None or native is None:
            return False
        from . import tvm_ffi_calls  # too slow an import for the hook

        with self.lock:
            if self._tvm_ffi_problem is None:
                if torch._C._get_tracing_state():  # a trace would record the test
                    return False
                self._tvm_ffi_problem = "its test was interrupted"
                self._tvm_ffi_problem = tvm_ffi_calls.introduce(module, native, torch) or ""
            if not self._tvm_ffi_problem:
                tvm_ffi_calls.take_calls(module.Function, native, self._wants_tvm_ffi)
        return True

    def knows_tvm_ffi(self) -> bool:
        """Whether an operator can call its functions natively, whoever makes the bare calls."""
        return (
            self._tvm_ffi_problem is not None or self._meet_tvm_ffi()
        ) and not self._tvm_ffi_problem

    def why_not_tvm_ffi(self) -> str | None:
        """None while we make its bare calls, or will once the program imports it."""
        if self.usable is None or not self._wants_tvm_ffi:
            return "they need our table and the native methods, and those are not both attached"
        self.knows_tvm_ffi()
        return self._tvm_ffi_problem or None

    @property
    def usable(self) -> Native | None:
        """The library, unless a conversion has loaded it while the package is disabled."""
        return None if self._only_converts else self.loaded

    def has_native_methods(self) -> bool:
        from torch import Tensor

        with self.lock:
            return self._patches.is_in_place(Tensor, "__dlpack__")

    def warn_of_failure(self, stacklevel: int) -> None:
        """Only once in a process. `stacklevel` counts from the caller."""
        with self.lock:
            failure = self.failure
            if failure is None or self._has_reported_failure or settings.is_set("DISABLE"):
                return
            self._has_reported_failure = True
        message = f"{failure} Until then, nothing is sped up, and its operators are slow."
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel + 1)
