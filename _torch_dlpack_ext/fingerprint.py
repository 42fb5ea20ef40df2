"""The key that ties a compiled library to one build of torch, one Python and our sources."""

import contextlib
import functools
import hashlib
import io
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES

from .settings import DIGEST_FILE, PACKAGE_DIR, SOURCE_DIR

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


def _sources_in(folder: str) -> list[str]:
    paths = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith((".h", ".cpp")) and not entry.name.startswith("."):
            paths.append(entry.path)
        elif entry.is_dir():
            paths += _sources_in(entry.path)
    return paths


def hash_sources() -> str:
    """Our sources as they are on disk now, with the file that holds the compiler's flags."""
    digest = hashlib.sha256()
    for path in (str(PACKAGE_DIR / "compile.py"), *_sources_in(str(SOURCE_DIR))):
        with io.FileIO(path) as source:
            digest.update(path.rpartition(os.sep)[2].encode(errors="replace") + source.readall())
    return digest.hexdigest()


def sources_digest() -> str:
    """As the install recorded it. A checkout has no record, since its sources change."""
    with contextlib.suppress(FileNotFoundError):
        return DIGEST_FILE.read_bytes().decode(errors="replace")
    return hash_sources()


def torch_release() -> tuple[int, ...]:
    import torch

    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def _as_torch_describes_itself() -> dict[str, str]:
    import torch

    backends = ("cuda", "hip", "xpu")
    return {
        "torch": str(torch.__version__),
        "revision": f"{torch.version.git_version}, debug={torch.version.debug}",
        "cxx11_abi": str(torch.compiled_with_cxx11_abi()),
        "backend": " ".join(f"{name}={getattr(torch.version, name, None)}" for name in backends),
        "python_abi": EXTENSION_SUFFIXES[0],  # also names the processor and the C library
        "platform": sys.platform,
    }


def _key_of(parts: dict[str, str]) -> str:
    """Safe in a file name. The version in front is only for people."""
    release = "".join(letter if letter.isalnum() else "_" for letter in parts["torch"][:24])
    return f"torch{release}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:20]}"


@functools.cache
def key() -> str:
    import torch

    build = _build_identity(_loaded_library_dir(os.path.dirname(torch.__file__)))
    return _key_of(_as_torch_describes_itself() | {"build": build, "sources": sources_digest()})


def frozen_key() -> str:
    """Reads no file: a frozen app has none of our sources, and may have stripped torch's binaries.

    So it is the same for each version of ours, and an app's upgrade overwrites the old library.
    """
    return _key_of(_as_torch_describes_itself())
