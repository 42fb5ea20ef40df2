"""Ships the sources and, where the target environment has torch, a library compiled for it.

Torch is no build requirement: that would fetch a second one, and compile against the wrong one.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import setuptools
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).absolute().parent
PRIVATE_PACKAGE = "_torch_dlpack_ext"
# Interpreters, each with its own torch, for a wheel that needs no compiler.
REQUESTED = [p for p in os.environ.get("TORCH_DLPACK_EXT_BUILD_FOR", "").split(os.pathsep) if p]


def compile_library(python: str, folder: Path) -> bool:
    # pip isolates the build through these variables; without them the user's torch is visible.
    environment = {
        k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")
    }
    if python == sys.executable:
        # The target environment need not have setuptools yet.
        environment["PYTHONPATH"] = str(Path(setuptools.__file__).parent.parent)
    command = [python, "-m", f"{PRIVATE_PACKAGE}.compile", str(folder)]
    return subprocess.call(command, cwd=ROOT, env=environment) == 0


class BuildPackage(build_py):
    def run(self) -> None:
        super().run()
        package = (
            ROOT if self.editable_mode else Path(self.build_lib).absolute()
        ) / PRIVATE_PACKAGE
        if not self.editable_mode:
            shutil.rmtree(package / "csrc", ignore_errors=True)
            shutil.copytree(ROOT / "csrc", package / "csrc")
        shutil.rmtree(package / "lib", ignore_errors=True)
        for python in REQUESTED:
            if not compile_library(python, package / "lib"):
                raise SystemExit(f"error: no library could be built for {python}")
        may_build = not REQUESTED and os.environ.get("TORCH_DLPACK_EXT_NO_BUILD") != "1"
        if may_build and not compile_library(sys.executable, package / "lib"):
            print("torch_dlpack_ext: installing the sources; the first import builds the library")


class BuildWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        # Any Python may install it: a library is loaded only where its key fits.
        built = Path(self.get_finalized_command("build_py").build_lib, PRIVATE_PACKAGE, "lib")
        platform = str(self.plat_name).replace("-", "_").replace(".", "_")
        return "py3", "none", platform if any(built.glob("torch*")) else "any"


setuptools.setup(cmdclass={"build_py": BuildPackage, "bdist_wheel": BuildWheel})
