"""Each usual way to install, into a fresh environment and used from outside the checkout."""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from support import run
from tools import cxx

pytestmark = pytest.mark.once
SITE = f"lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"
OUR_SITE = cxx.package_dir("torch").parent


class Environment:
    """Links to another environment's packages, which is quicker than installing torch again."""

    def __init__(self, installation, python=sys.executable):
        self.installation = installation
        self.prefix = installation.root / "environment"
        self.python = self.prefix / "bin/python"
        self.site = self.prefix / SITE
        run(python, "-m", "venv", "--without-pip", self.prefix)
        self.link(OUR_SITE)

    def link(self, site, only="*"):
        for entry in self.site.iterdir():
            if entry.is_symlink():
                entry.unlink()
        for entry in site.glob(only):
            if "torch_dlpack_ext" not in entry.name:
                (self.site / entry.name).symlink_to(entry)

    def run(self, *arguments, **changes):
        variables = self.installation.variables | {"PYTHONPATH": None} | changes
        return run(self.python, *arguments, **variables)

    def pip_install(self, *arguments, **changes):
        return self.run("-m", "pip", "install", *arguments, **changes)

    def status(self, **changes):
        return json.loads(self.run("-m", "torch_dlpack_ext", "status", "--json", **changes).stdout)

    def assert_compiled_during_install(self, package=None):
        state = self.status()
        assert state["autoloaded"]
        assert Path(state["library"]).parent == (package or self.site) / "_torch_dlpack_ext/lib"

    def assert_builds_at_first_import(self):
        assert self.installation.compilations == 0
        result = self.run("-c", "import torch_dlpack_ext as t; print(t.status().library)")
        assert "building the library" in result.stderr
        assert Path(result.stdout.strip()).parent == self.installation.cache


@pytest.fixture
def fresh(installation):
    return Environment(installation)


def distribution(fresh, kind, **changes):
    sources = fresh.installation.sources
    fresh.run("-m", "build", f"--{kind}", "--no-isolation", sources, **changes)
    (built,) = (sources / "dist").iterdir()
    return built


def test_pip_install_with_the_real_compiler(fresh, installation):
    output = fresh.pip_install("--verbose", installation.sources, CXX=None)
    assert "Collecting torch" not in output.stdout + output.stderr
    assert Path(fresh.status(cwd=installation.sources)["library"]).is_relative_to(fresh.site)
    shutil.rmtree(installation.sources)
    fresh.assert_compiled_during_install()
    assert (fresh.site / "torch_dlpack_ext/py.typed").exists()
    assert (fresh.site / "_torch_dlpack_ext/_native.pyi").exists()
    fresh.run("-m", "pip", "uninstall", "--yes", "torch-dlpack-ext")
    fresh.run("-c", "import torch; assert not hasattr(torch.Tensor, '__c_dlpack_exchange_api__')")


def test_git_url(fresh, installation):
    git = ["git", "-C", installation.sources, "-c", "user.name=test", "-c", "user.email=test"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run(*git, *command)
    fresh.pip_install(f"git+{installation.sources.as_uri()}")
    fresh.assert_compiled_during_install()


def test_sdist(fresh):
    fresh.pip_install(distribution(fresh, "sdist"))
    fresh.assert_compiled_during_install()


def test_editable(fresh, installation):
    fresh.pip_install("--editable", installation.sources)
    fresh.assert_compiled_during_install(installation.sources)


def test_uv(fresh, installation):
    uv = ["-m", "uv", "pip", "install", "--no-deps", "--python", fresh.python]
    installation.python(*uv, installation.sources, PYTHONPATH=None)
    fresh.assert_builds_at_first_import()


def test_before_torch_is_installed(fresh, installation):
    fresh.link(OUR_SITE, only="pip*")
    fresh.pip_install("--no-deps", installation.sources)
    fresh.link(OUR_SITE)
    fresh.assert_builds_at_first_import()


def test_without_a_compiler_the_install_still_succeeds(fresh, installation):
    fresh.pip_install(installation.sources, CXX="/nonexistent/c++")
    fresh.assert_builds_at_first_import()


def test_wheel_for_two_torches_needs_no_compiler(installation):
    other_site = next(cxx.ROOT.glob(f".envs/2.9*/{SITE}"), None)
    if other_site is None or torch.__version__.startswith("2.9"):
        pytest.skip("needs a second torch on this Python; `make matrix TORCH=2.9` installs one")
    other_python = other_site.parents[2] / "bin/python"
    fresh = Environment(installation, other_python)  # conda's torch needs conda's Python
    pythons = f"{sys.executable}{os.pathsep}{other_python}"
    wheel = distribution(fresh, "wheel", CXX=None, TORCH_DLPACK_EXT_BUILD_FOR=pythons)
    assert sum(name.endswith(".so") for name in zipfile.ZipFile(wheel).namelist()) == 2
    assert "-any" not in wheel.name
    bare = {"PATH": fresh.python.parent, "CXX": None}
    fresh.pip_install(wheel, **bare)
    for site, version in ((OUR_SITE, torch.__version__), (other_site, "2.9")):
        fresh.link(site)
        state = fresh.status(**bare)
        assert state["autoloaded"]
        assert state["torch"].startswith(version)
        assert Path(state["library"]).is_relative_to(fresh.site)


def test_kit_examples_against_the_installed_wheel(fresh, installation, tmp_path):
    fresh.pip_install(distribution(fresh, "wheel"))
    shutil.rmtree(installation.sources)
    examples = shutil.copytree(cxx.ROOT / "examples/kit", tmp_path / "examples")
    by_setuptools, by_cmake = tmp_path / "setuptools", tmp_path / "cmake"
    fresh.pip_install("--no-build-isolation", "--target", by_setuptools, examples, CXX=None)
    package = fresh.run("-m", "torch_dlpack_ext", "cmakedir").stdout.strip()
    assert Path(package).is_relative_to(fresh.site)
    options = [f"-Ddlx_DIR={package}", f"-DPython_EXECUTABLE={fresh.python}"]
    fresh.run("-m", "cmake", "-S", examples, "-B", by_cmake, *options, CXX=None)
    fresh.run("-m", "cmake", "--build", by_cmake)
    code = """if True:
        import pathlib, torch, torch_dlpack_ext, axpb, tiny_array
        assert pathlib.Path(torch_dlpack_ext.get_include(), "dlx/python.h").exists()
        print(axpb.axpb(2, torch.from_dlpack(tiny_array.Array(1, 3)), 1))
    """
    for folder in (by_setuptools, by_cmake):
        assert fresh.run("-c", code, PYTHONPATH=folder).stdout == "tensor([[1., 3., 5.]])\n"
