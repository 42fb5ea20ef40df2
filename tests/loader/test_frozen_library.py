"""The loader in an app that is laid out as PyInstaller would. `make frozen` freezes real ones."""

import os
import shutil

import pytest

import torch_dlpack_ext
from _torch_dlpack_ext import store

pytestmark = pytest.mark.slow


@pytest.fixture
def library(installation):
    folder = installation.sources / "_torch_dlpack_ext/lib/frozen"
    folder.mkdir(parents=True)
    shutil.rmtree(installation.sources / "csrc")
    frozen = folder / store.frozen_name()
    shutil.copy(torch_dlpack_ext.status().library, frozen)
    return frozen


def start(installation, before="", app=None):
    mark = f"import sys; sys.frozen, sys._MEIPASS = True, {str(app or installation.sources)!r}\n"
    return installation.report(mark + before, TORCH_DEVICE_BACKEND_AUTOLOAD=0)


def test_an_upgrade_may_leave_an_older_library_beside_it(installation, library):
    library.with_name(f"torch2_4_0-0{library.suffix}").write_text("an older one")
    assert start(installation)["library"] == str(library)


@pytest.mark.parametrize("change", ["__version__ += '.post1'", "version.cuda = '99.0'"])
def test_it_is_not_loaded_into_a_torch_that_the_app_has_downloaded(installation, library, change):
    report = start(installation, f"import torch; torch.{change}\n")
    assert not report["active"] and "freeze it again" in report["warnings"][0]
    assert installation.compilations == 0


def test_it_may_have_the_owner_and_the_mode_of_its_package(installation, library):
    package = library.parents[2]
    package.chmod(0o755)
    library.chmod(0o775)
    assert "has mode 775" in start(installation)["reason"]
    package.chmod(0o775)
    if os.geteuid() == 0:
        for path in (package, library):
            os.chown(path, 54321, 54321)
    assert start(installation)["library"] == str(library)


def test_a_frozen_launcher_may_import_us_from_outside_itself(installation, tmp_path):
    cached = installation.fill_cache()
    assert start(installation, app=tmp_path / "launcher")["library"] == str(cached)


def test_a_script_that_only_imitates_the_apps_folder_is_not_frozen(installation):
    cached = installation.fill_cache()
    assert start(installation, "del sys.frozen\n")["library"] == str(cached)


def test_an_app_announces_no_build_that_it_cannot_start(installation, tmp_path):
    report = start(installation, app=tmp_path / "launcher")
    assert "this Python is embedded" in report["reason"] and "building" not in report["stderr"]
