"""Ships the sources and, where the target environment has torch, a library compiled for it.

Torch is no build requirement: that would fetch a second one, and compile against the wrong one.
"""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import setuptools
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).absolute().parent
sys.path.insert(0, str(ROOT))

from _torch_dlpack_ext import failure, fingerprint, settings, store  # noqa: E402

PRIVATE_PACKAGE = settings.PACKAGE_DIR.name
# For a wheel that needs no compiler: interpreters, each with its torch, or folders of libraries.
REQUESTED = [p for p in os.environ.get("TORCH_DLPACK_EXT_BUILD_FOR", "").split(os.pathsep) if p]


def environment_for(python: str) -> dict[str, str]:
    environment = {**os.environ, **failure.LOG_VARIABLES}
    if python != sys.executable or importlib.util.find_spec("torch") is None:
        # pip isolates the build through these variables; without them the user's torch is visible.
        environment.pop("PYTHONPATH", None)
        environment.pop("PYTHONNOUSERSITE", None)
    folders = [str(ROOT), environment.get("PYTHONPATH")]
    if python == sys.executable:
        # The target environment need not have setuptools yet.
        folders.append(str(Path(setuptools.__file__).parent.parent))
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def compile_library(python: str, log: Path) -> failure.UnavailableError | None:
    """Into the log's folder. The log stays only if it explains a failure."""
    command = [python, "-m", f"{PRIVATE_PACKAGE}.compile", str(log.parent)]

    def compile_with(*options: str) -> int:
        variables = environment_for(python)
        with log.open("ab") as output:
            return subprocess.call(
                [*command, *options], cwd=ROOT, env=variables, stdout=output, stderr=output
            )

    code = failure.compile_with_fallback(compile_with, log)
    print(log.read_bytes().decode("ascii", "ignore"), flush=True)
    error = failure.diagnose(log, code) if code != 0 else None
    if error is None or error.cause == failure.NO_TORCH:
        log.unlink()
    return error


def tell_user(message: str) -> None:
    """Installers show a successful build's output only with -v, so this also tries the terminal."""
    print(f"torch_dlpack_ext: {message}", file=sys.stderr)
    with contextlib.suppress(OSError), open("CON" if os.name == "nt" else "/dev/tty", "w") as tty:
        print(f"\ntorch_dlpack_ext: {message}", file=tty)


def add_requested(entry: str, log: Path) -> None:
    path = Path(entry).expanduser()
    if path.is_dir() and (names := store.libraries_in(path)):
        for file in (*(path / name for name in names), *path.glob(f"{store.PROBES_PREFIX}*")):
            shutil.copy(file, log.parent)
    elif (python := shutil.which(str(path))) is None:
        raise SystemExit(
            f"error: {entry} in TORCH_DLPACK_EXT_BUILD_FOR is neither a Python nor a folder of "
            "libraries; give a path such as /envs/torch29/bin/python"
        )
    elif error := compile_library(python, log):
        cause = "it has no torch" if error.cause == failure.NO_TORCH else error.cause
        raise SystemExit(f"error: no library could be built for {entry}: {cause}")


def add_own_library(log: Path) -> None:
    """Never fails the install. Without a library, it leaves the reason for `status`."""
    if settings.is_set("NO_BUILD"):
        cause = f"{settings.spelling('NO_BUILD')} was set"
        failure.record(failure.UnavailableError(cause, failure.RUN_BUILD), log)
    elif error := compile_library(sys.executable, log):
        failure.record(error, log)
        message = f"the install builds no library because {error.cause}. To fix it, {error.remedy}."
        # A wheel of sources, built where there is no torch, is nothing to interrupt anyone for.
        (print if error.cause == failure.NO_TORCH else tell_user)(message)


def add_cmake_package(site: Path, sources: str) -> None:
    """scikit-build-core has CMake search site-packages, for a folder whose name starts with dlx."""
    (folder := site / "dlx-torch_dlpack_ext").mkdir(parents=True, exist_ok=True)
    text = f'include("{sources}/cmake/dlxConfig.cmake")\n'
    (folder / "dlxConfig.cmake").write_text(text, encoding="utf-8")


class BuildPackage(build_py):
    def run(self) -> None:
        super().run()
        for message in settings.unreadable_switches():
            tell_user(message)
        if self.editable_mode:
            package = settings.PACKAGE_DIR
            # The entry point must outlive the clone.
            site = vars(self.get_finalized_command("install"))["install_lib"]
            shutil.copy(ROOT / "torch_dlpack_ext_autoload.py", site)
            add_cmake_package(Path(site), settings.SOURCE_DIR.as_posix())
        else:
            package = Path(self.build_lib, PRIVATE_PACKAGE).absolute()
            shutil.copytree(settings.SOURCE_DIR, package / "csrc")
            (package / settings.DIGEST_FILE.name).write_text(fingerprint.hash_sources())
            sources = f"${{CMAKE_CURRENT_LIST_DIR}}/../{PRIVATE_PACKAGE}/csrc"
            add_cmake_package(package.parent, sources)
        log = package / settings.BUNDLED_DIR.name / settings.INSTALL_LOG
        if self.editable_mode and settings.is_set("NO_BUILD") and not REQUESTED:
            return  # other environments may share this clone, and its libraries
        shutil.rmtree(log.parent, ignore_errors=True)
        log.parent.mkdir(exist_ok=True)  # Windows cannot delete a library that a process has loaded
        for entry in REQUESTED:
            add_requested(entry, log)
        if not REQUESTED:
            add_own_library(log)


class BuildWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        # Any Python may install it: a library is loaded only where its key fits.
        built = Path(self.get_finalized_command("build_py").build_lib, PRIVATE_PACKAGE, "lib")
        platform = str(self.plat_name).replace("-", "_").replace(".", "_")
        return "py3", "none", platform if any(built.glob("torch*")) else "any"


# setuptools packs all that it finds in its build folder, also what an earlier build left there.
(ROOT / "build").mkdir(exist_ok=True)
with tempfile.TemporaryDirectory(dir=ROOT / "build", prefix="package-") as fresh:
    setuptools.setup(
        cmdclass={"build_py": BuildPackage, "bdist_wheel": BuildWheel},
        options={"build": {"build_base": fresh}},
    )
