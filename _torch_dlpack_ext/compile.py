"""Compiles the library for this interpreter's torch. The one list of sources and flags.

Always a process of its own: `python -m _torch_dlpack_ext.compile FOLDER`.
"""

import argparse
import os
import platform
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import failure, fingerprint, scratch, store
from .settings import SOURCE_DIR

if sys.platform == "win32":
    _COMPILE_FLAGS = ["/O2", "/bigobj", "/utf-8", "/DNOMINMAX", "/DWIN32_LEAN_AND_MEAN"]
else:
    # Vector copies of freshly written fields stall the processor.
    _COMPILE_FLAGS = [
        "-O2",
        "-fno-tree-vectorize",
        "-g0",
        "-pipe",
        "-fvisibility=hidden",
        "-fvisibility-inlines-hidden",
    ]
_LINK_FLAGS = []
if sys.platform == "linux":
    _COMPILE_FLAGS += ["-fno-plt"]
    _LINK_FLAGS += ["-ldl"]

_UNASKED, _ASKED = ("table/**/*.cpp", "module.cpp"), ("operator/**/*.cpp", "triton/*.cpp")


def _sources(*patterns: str) -> list[Path]:
    found = (path for pattern in patterns for path in sorted(SOURCE_DIR.glob(pattern)))
    return [path for path in found if not path.name.startswith(".")]


def units(with_operators: bool) -> dict[str, list[Path]]:
    """Within a unit, torch's headers are parsed once and calls inline across files.

    Only the operators need the dispatcher's headers, which take as long as the rest's own code.
    """
    table = {"table.cpp": _sources(*_UNASKED)}
    return table | ({"operators.cpp": _sources(*_ASKED)} if with_operators else {})


def unity_source(key: str, sources: Sequence[Path] = ()) -> str:
    """The given sources, or else all, as one unit."""
    sources = sources or _sources(*_UNASKED, *_ASKED)
    names = (path.relative_to(SOURCE_DIR).as_posix() for path in sources)
    includes = "".join(f'#include "{name}"\n' for name in names)
    return f'#define TORCH_DLPACK_EXT_KEY "{key}"\n{includes}'


def _side_by_side(compile_all: Callable[..., list[str]]) -> Callable[..., list[str]]:
    """setuptools compiles one extension's sources in turn."""

    def compile_each(sources: list[str], **options: object) -> list[str]:
        with ThreadPoolExecutor(2) as pool:
            jobs = [pool.submit(compile_all, [source], **options) for source in sources]
        return [path for job in jobs for path in job.result()]

    return compile_each


def _msvc_build() -> tuple[type, list[str]]:
    """The build command and its flags.

    Not torch's BuildExtension. With MSVC, that loses every flag under setuptools 84, and refuses to
    run in a Visual Studio prompt unless DISTUTILS_USE_SDK is set.
    """
    from setuptools.command.build_ext import build_ext
    from torch.utils.cpp_extension import COMMON_MSVC_FLAGS

    standard = "/std:c++20" if fingerprint.torch_release() >= (2, 12) else "/std:c++17"
    return build_ext, [*COMMON_MSVC_FLAGS, standard, *_COMPILE_FLAGS]


def _unix_build() -> tuple[type, list[str]]:
    """The build command and its flags. Torch's BuildExtension adds the C++ standard and ABI."""
    import setuptools
    from torch.utils import cpp_extension

    compiler = failure.compiler()
    if shutil.which(shlex.split(compiler)[0]) is None:
        raise SystemExit(f"error: no C++ compiler: {compiler} was not found")
    # As torch chooses, not the one that built Python. Older setuptools compiles C++ with CC.
    os.environ.update(CC=compiler, CXX=compiler)
    if sys.platform == "darwin":
        # A universal Python would compile for two processors, and torch has only one.
        os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")

    class Build(cpp_extension.BuildExtension):
        def build_extension(self, ext: setuptools.Extension) -> None:
            self.compiler.compile = _side_by_side(self.compiler.compile)
            super().build_extension(ext)

    return Build.with_options(use_ninja=False), _COMPILE_FLAGS  # type: ignore[no-untyped-call]


def _compile_here(key: str, with_operators: bool) -> tuple[Path, Path]:
    """Returns the library, and the checker's probes."""
    import setuptools
    from torch.utils import cpp_extension

    command, flags = _msvc_build() if sys.platform == "win32" else _unix_build()
    sources_of = units(with_operators)
    for name, sources in sources_of.items():
        Path(name).write_text(unity_source(key, sources), encoding="utf-8")
    extension = cpp_extension.CppExtension(  # type: ignore[no-untyped-call]
        "_native",
        list(sources_of),
        include_dirs=[str(SOURCE_DIR), str(SOURCE_DIR / "include")],
        define_macros=[] if with_operators else [("TORCH_DLPACK_EXT_WITHOUT_OPERATORS", None)],
        extra_compile_args=flags,
        extra_link_args=_LINK_FLAGS,
    )
    Path("probes.cpp").write_text('#include "checker/probes.cpp"\n')
    probes = setuptools.Extension(
        "_probes",
        ["probes.cpp"],
        extension.include_dirs,
        language="c++",
        extra_compile_args=flags,
    )
    setuptools.setup(
        name="native",
        ext_modules=[extension, probes],
        cmdclass={"build_ext": command},
        script_args=["--no-user-cfg", "build_ext", "--build-lib=out", "--build-temp=objects"],
    )
    out = Path("out").absolute()
    return next(out.glob("_native.*")), next(out.glob("_probes.*"))


def compile_into(folder: Path, key: str, with_operators: bool) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    scratch.remove_abandoned(folder)
    with scratch.folder_in(folder) as private:
        try:
            os.chdir(private)
            built, probes = _compile_here(key, with_operators)
            store.seal(built)
            store.seal(probes)
            # A library that fails its self-test, or crashes, does so here and is never published.
            store.load_unchecked(built)
            store.publish(probes, folder, store.PROBES_PREFIX + key)
            return store.publish(built, folder, key)
        finally:
            os.chdir(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--key", help="fail unless this interpreter's torch has this key")
    parser.add_argument("--without-operators", action="store_true", help="build only the table")
    arguments = parser.parse_args()
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    try:
        import torch
    except ModuleNotFoundError as error:
        raise SystemExit(f"error: {sys.executable} has no torch: {error}") from error
    if not SOURCE_DIR.is_dir() or fingerprint.hash_sources() != fingerprint.sources_digest():
        raise SystemExit(f"error: the sources in {SOURCE_DIR} are not those that were installed")
    key = fingerprint.key()
    if arguments.key not in (None, key):
        raise SystemExit(f"error: {torch.__file__} or our sources changed after the program began")
    try:
        print(compile_into(arguments.folder, key, not arguments.without_operators))
    except store.UnusableLibraryError as error:
        raise SystemExit(f"error: {error}") from error
    return 0


if __name__ == "__main__":
    sys.exit(main())
