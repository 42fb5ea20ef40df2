"""Tells when the program has imported a module that we must not import ourselves."""

import contextlib
import importlib.machinery
import sys
from collections.abc import Callable
from typing import Any


class Arrival:
    """A finder that finds nothing of its own. It leaves sys.meta_path when its work is done."""

    def __init__(self, name: str, announce: Callable[[], object]) -> None:
        self._name, self._announce = name, announce

    def expect(self) -> None:
        """Announces the module now if it is there, or else at the end of its import."""
        self.cancel()
        if sys.modules.get(self._name) is None:
            sys.meta_path = [self, *sys.meta_path]  # another thread may be reading the old list
        else:
            self._announce()

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path = [each for each in sys.meta_path if each is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        def exec_module(module: object) -> None:
            spec.loader.exec_module = inner
            inner(module)
            if self in sys.meta_path:
                with contextlib.suppress(Exception):  # the import must not fail for us
                    self.expect()

        if name != self._name or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        # The loader of a source file serves no other module.
        if isinstance(getattr(spec, "loader", None), importlib.machinery.SourceFileLoader):
            inner, spec.loader.exec_module = spec.loader.exec_module, exec_module
        return spec
