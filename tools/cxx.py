"""Compiles the small native programs of the tests and benchmarks, once per content."""

import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import filelock

ROOT = Path(__file__).absolute().parent.parent
KIT = ROOT / "csrc" / "include"
PYTHON_INCLUDE = sysconfig.get_path("include")


def package_dir(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"{name} is not installed; see requirements/")
    return Path(spec.origin).parent


def torch_include_dir() -> Path:
    candidates = (package_dir("torch") / "include", Path(sys.base_prefix, "include"))
    return next(folder for folder in candidates if (folder / "ATen").exists())


def kit_flags() -> list[str]:
    return ["-std=c++17", f"-I{KIT}", f"-isystem{PYTHON_INCLUDE}", f"-isystem{torch_include_dir()}"]


def torch_flags() -> list[str]:
    import torch

    standard = "20" if torch.__version__ >= "2.12" else "17"
    libraries = package_dir("torch") / "lib"
    return [
        *kit_flags(),
        f"-std=c++{standard}",
        f"-isystem{torch_include_dir() / 'torch/csrc/api/include'}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-L{libraries}",
        "-lc10",
        "-ltorch_cpu",
        "-ltorch_python",
    ]


def tvm_ffi_flags() -> list[str]:
    root = package_dir("tvm_ffi")
    folders = (root / "include", root / "3rdparty/dlpack/include")
    return ["-std=c++17", *(f"-isystem{f}" for f in folders), f"-L{root / 'lib'}", "-ltvm_ffi"]


def libtorch_flags() -> list[str]:
    """For dlx/libtorch.h, with no Python. The libraries are those that this process has loaded."""
    flags = [*tvm_ffi_flags(), *torch_flags()]
    return [flag for flag in flags if flag not in (f"-isystem{PYTHON_INCLUDE}", "-ltorch_python")]


def sanitizer_environment() -> dict[str, str]:
    """For a Python that loads a module built with AddressSanitizer."""
    # The sanitiser must find libstdc++'s throw as it starts.
    names = ("libasan.so", "libstdc++.so")
    paths = [subprocess.check_output(["c++", f"-print-file-name={n}"], text=True) for n in names]
    return {
        "LD_PRELOAD": " ".join(path.strip() for path in paths),
        # Python and torch leave memory to the exit; the tests count their own.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "PYTHONMALLOC": "malloc",
    }


def sanitized_command(program: Path) -> list[str]:
    """Older sanitisers crash now and then under the address randomisation of recent kernels."""
    prefix = ["setarch", platform.machine(), "-R"] if shutil.which("setarch") else []
    return [*prefix, str(program)]


def _inputs(sources: Sequence[Path], flags: Sequence[str]) -> bytes:
    """The sources, and all that they may include apart from installed packages' headers."""
    text = b"".join(path.read_bytes() for path in sources)
    files = [*ROOT.glob("tests/**/*.h")]
    if b"csrc/table" in text:
        files += ROOT.glob("csrc/**/*.[hc]*")
    for flag in flags:
        if flag.startswith("-I"):
            files += Path(flag[2:]).rglob("*.h")
    return text + b"".join(path.read_bytes() for path in sorted(files))


def build(sources: Sequence[Path], flags: Sequence[str], compiler: str = "c++") -> Path:
    """An executable, unless `flags` say otherwise."""
    command = [compiler, "-O2", *map(str, sources), *flags, *os.environ.get("CXXFLAGS", "").split()]
    key = repr((command, sys.version)).encode() + _inputs(sources, flags)
    digest = hashlib.sha256(key).hexdigest()[:16]
    suffix = ".so" if "-shared" in flags else ".o" if "-c" in flags else ""
    target = ROOT / "build" / "native" / f"{sources[0].stem}-{digest}{suffix}"
    target.parent.mkdir(parents=True, exist_ok=True)
    # Tests that run side by side often need the same program.
    with filelock.FileLock(f"{target}.lock"):
        if not target.exists():
            # A sanitiser that was preloaded for the tests must not run inside the compiler.
            environment = {k: v for k, v in os.environ.items() if k != "LD_PRELOAD"}
            subprocess.run([*command, "-o", f"{target}.part"], check=True, env=environment)
            os.replace(f"{target}.part", target)
    return target


def shared(source: Path, flags: Sequence[str] = (), extra: Sequence[Path] = ()) -> Path:
    return build([source, *extra], ["-shared", "-fPIC", *(flags or kit_flags())])


def load_module(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def module(source: Path, flags: Sequence[str] = (), extra: Sequence[Path] = ()) -> ModuleType:
    """A Python extension module that is named after its source."""
    return load_module(source.stem, shared(source, flags, extra))


def nanobind_flags() -> list[str]:
    root = package_dir("nanobind")
    folders = (root / "include", root / "ext/robin_map/include")
    flags = ["-DNDEBUG", "-fvisibility=hidden", "-fno-strict-aliasing"]
    return [*kit_flags(), *flags, *(f"-isystem{folder}" for folder in folders)]


def nanobind_runtime(flags: Sequence[str]) -> Path:
    source = package_dir("nanobind") / "src/nb_combined.cpp"
    return build([source], [*nanobind_flags(), *flags, "-c", "-fPIC"])


def nanobind_module(source: Path, flags: Sequence[str] = ()) -> ModuleType:
    return module(source, [*nanobind_flags(), *flags], [nanobind_runtime(flags)])
