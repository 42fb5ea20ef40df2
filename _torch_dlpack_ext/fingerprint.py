"""The key that ties a compiled library to one build of torch, one Python and our sources."""

import functools
import hashlib
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES

from .settings import PACKAGE_DIR, SOURCE_DIR

_TORCH_LIBRARIES = ("c10", "torch_cpu", "torch_python")
_SAMPLE_BYTES = 16384


def _build_identity(library_dir: str) -> str:
    """Tells apart builds with one version number, and is the same on every machine.

    The two ends of a shared library hold its build id and its table of sections; reading all of it
    would cost every `import torch` a large part of a second.
    """
    digest = hashlib.sha256()
    for stem in _TORCH_LIBRARIES:
        for name in (f"lib{stem}.so", f"lib{stem}.dylib", f"{stem}.dll"):
            try:
                with open(os.path.join(library_dir, name), "rb") as library:
                    digest.update(library.read(_SAMPLE_BYTES))
                    size = library.seek(0, os.SEEK_END)
                    library.seek(max(0, size - _SAMPLE_BYTES))
                    digest.update(b"%d%s" % (size, library.read()))
            except FileNotFoundError:
                continue
    return digest.hexdigest()


def _loaded_library_dir(torch_dir: str) -> str:
    """torch/lib, or the prefix's library folder for distributions that move the files there."""
    candidates = [os.path.join(torch_dir, "lib")]
    for prefix in (sys.prefix, sys.base_prefix):
        candidates += [os.path.join(prefix, "lib"), os.path.join(prefix, "Library", "bin")]
    for folder in candidates:
        names = ("libc10.so", "libc10.dylib", "c10.dll")
        if any(os.path.exists(os.path.join(folder, name)) for name in names):
            return folder
    return candidates[0]


def _sources_digest() -> str:
    paths = [str(PACKAGE_DIR / "compile.py")]  # it holds the flags
    for folder, subfolders, names in os.walk(SOURCE_DIR):
        subfolders.sort()
        paths += [os.path.join(folder, n) for n in sorted(names) if n.endswith((".h", ".cpp"))]
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb", buffering=0) as source:
            digest.update(os.fsencode(os.path.basename(path)) + source.read())
    return digest.hexdigest()


def components() -> dict[str, str]:
    import torch

    backends = ("cuda", "hip", "xpu")
    return {
        "torch": str(torch.__version__),
        "revision": f"{torch.version.git_version}, debug={torch.version.debug}",
        "build": _build_identity(_loaded_library_dir(os.path.dirname(torch.__file__))),
        "cxx11_abi": str(torch.compiled_with_cxx11_abi()),
        "backend": " ".join(f"{name}={getattr(torch.version, name, None)}" for name in backends),
        "python_abi": EXTENSION_SUFFIXES[0],  # also names the processor and the C library
        "platform": sys.platform,
        "sources": _sources_digest(),
    }


@functools.cache
def key() -> str:
    """Safe in a file name. The version in front is only for people."""
    parts = components()
    release = "".join(letter if letter.isalnum() else "_" for letter in parts["torch"][:24])
    return f"torch{release}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:20]}"
