"""Each usual way to install, into a fresh environment and used from outside the checkout."""

import contextlib
import os
import pty
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import torch

import torch_dlpack_ext
from support import environment, run
from support.extras import missing
from support.installation import OUR_SITE, SITE, Environment
from tools import cxx

pytestmark = pytest.mark.once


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


def test_git_url_with_a_safe_path(fresh, installation):
    fresh.pip_install(installation.git_url(), PYTHONSAFEPATH=1)
    fresh.assert_compiled_during_install()
    fresh.assert_runs_the_readme()


@pytest.mark.slow
def test_torch_that_is_only_on_the_python_path(fresh, installation, tmp_path):
    elsewhere = fresh.site.rename(tmp_path / "elsewhere")
    fresh.site.mkdir()
    fresh.pip_install("--no-build-isolation", installation.sources, PYTHONPATH=elsewhere)
    assert fresh.status(PYTHONPATH=elsewhere)["autoloaded"]


@pytest.mark.slow
def test_sdist(fresh):
    fresh.pip_install(fresh.distribution("sdist"))
    fresh.assert_compiled_during_install()


@pytest.mark.slow
def test_before_torch_is_installed(fresh, installation):
    fresh.link(OUR_SITE, only="pip*")
    fresh.pip_install("--no-deps", installation.sources)
    fresh.link(OUR_SITE)
    fresh.assert_builds_at_first_import(because="the installer kept torch out of sight")


@pytest.mark.slow
def test_without_a_compiler_the_install_succeeds_and_says_why(fresh, installation):
    changes = {"PYTHONPATH": None, "CXX": "/nonexistent/c++", "TORCH_DLPACK_EXT_NO_BUILD": "maybe"}
    child, terminal = pty.fork()
    if child == 0:
        command = [fresh.python, "-m", "pip", "install", "--quiet", installation.sources]
        os.execve(fresh.python, command, environment(**installation.variables | changes))
    seen = b""
    with contextlib.suppress(OSError):  # how a terminal ends
        while chunk := os.read(terminal, 4096):
            seen += chunk
    assert os.waitpid(child, 0)[1] == 0
    assert b"builds no library because there is no C++ compiler. To fix it, install" in seen
    assert b"NO_BUILD=maybe' is neither on nor off" in seen
    log = fresh.site / "_torch_dlpack_ext/lib/install.log"
    assert "/nonexistent/c++ was not found" in log.read_text()
    reason = fresh.status(check=False, CXX=changes["CXX"])["reason"]
    assert f"built none because there is no C++ compiler; the compiler's log is {log}" in reason
    assert "compiler" not in fresh.status(check=False)["reason"]  # now there is one
    fresh.run("-W", "error::RuntimeWarning", "-c", "import torch_dlpack_ext")


def test_a_wheel_has_only_what_the_clone_has_now(fresh, installation):
    sources = installation.sources
    for folder in ("build/lib", f"build/bdist.{sysconfig.get_platform()}/wheel", "."):
        for name in ("torch_dlpack_ext/removed.py", "_torch_dlpack_ext/lib/torch_removed.so"):
            if folder != "." or name.endswith(".so"):
                (sources / folder / name).parent.mkdir(parents=True, exist_ok=True)
                (sources / folder / name).touch()
    (sources / "csrc/CMakeLists.txt").touch()
    wheel = fresh.distribution("wheel", TORCH_DLPACK_EXT_NO_BUILD="Yes")
    assert wheel.name == f"torch_dlpack_ext-{torch_dlpack_ext.__version__}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        assert [name for name in archive.namelist() if "removed" in name] == []
        assert "_torch_dlpack_ext/csrc/CMakeLists.txt" in archive.namelist()
        assert b"NO_BUILD=Yes was set" in archive.read("_torch_dlpack_ext/lib/install.failed")


def test_a_wheel_takes_libraries_that_are_already_built(fresh, installation):
    name = installation.fill_cache().name
    wheel = fresh.distribution("wheel", TORCH_DLPACK_EXT_BUILD_FOR=installation.cache)
    assert f"_torch_dlpack_ext/lib/{name}" in zipfile.ZipFile(wheel).namelist()
    assert installation.compilations == 0
    with pytest.raises(AssertionError, match="neither a Python nor a folder of libraries"):
        fresh.distribution("wheel", TORCH_DLPACK_EXT_BUILD_FOR=installation.sources)


@pytest.mark.slow
def test_wheel_for_two_torches_needs_no_compiler(installation):
    other_site = next(cxx.ROOT.glob(f".envs/2.16*/{SITE}"), None)
    if torch.__version__.startswith("2.16"):
        pytest.skip("torch 2.16 is the second torch")
    if other_site is None:
        missing("a second torch on this Python; run `make environments TORCH=2.16`")
    other_python = other_site.parents[2] / "bin/python"
    run(other_python, "-m", "torch_dlpack_ext", "build")  # for the compiler to replay
    fresh = Environment(installation)
    pythons = f"{sys.executable}{os.pathsep}{other_python}"
    wheel = fresh.distribution("wheel", TORCH_DLPACK_EXT_BUILD_FOR=pythons)
    names = zipfile.ZipFile(wheel).namelist()
    assert [sum(f"/lib/{kind}" in name for name in names) for kind in ("torch", "probes")] == [2, 2]
    assert "-any" not in wheel.name
    bare = {"PATH": fresh.python.parent, "CXX": None}
    fresh.pip_install(wheel, **bare)
    for site, version in ((OUR_SITE, torch.__version__), (other_site, "2.16")):
        fresh.link(site)
        state = fresh.status(**bare)
        assert state["autoloaded"]
        assert state["torch"].startswith(version)
        assert Path(state["library"]).is_relative_to(fresh.site)


@pytest.mark.slow
def test_examples_against_the_installed_wheel(fresh, installation, tmp_path):
    fresh.pip_install(fresh.distribution("wheel"))
    shutil.rmtree(installation.sources)
    fresh.assert_runs_the_readme()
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
