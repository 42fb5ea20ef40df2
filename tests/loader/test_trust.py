"""A library is loaded only if no other user can have written it."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import torch_dlpack_ext
from _torch_dlpack_ext import failure, fingerprint, settings, store

pytestmark = pytest.mark.once
READY = Path(torch_dlpack_ext.status().library)
KEY = fingerprint.key()
OTHER = 54321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def library(tmp_path):
    return Path(shutil.copy(READY, tmp_path))


@needs_root
def test_another_users_library_is_passed_over_for_a_build(installation):
    ours = installation.fill_cache()
    theirs = ours.rename(str(ours).replace(settings.user_tag(), "user"))
    os.chown(theirs, OTHER, OTHER)
    installation.cache.chmod(0o1777)
    report = installation.report(TORCH_DLPACK_EXT_NO_BUILD=1)
    assert not report["active"] and f"belongs to user {OTHER}" in report["reason"]
    assert Path(installation.report()["library"]).stat().st_uid == 0


@needs_root
def test_the_owners_that_are_trusted(library, tmp_path, monkeypatch):
    (prefix := tmp_path / "python").mkdir()
    monkeypatch.setattr(sys, "prefix", str(prefix))
    monkeypatch.setattr(os, "geteuid", lambda: OTHER + 1)
    for owner in (0, OTHER + 1):
        os.chown(library, owner, owner)
        assert store.load(library, KEY).key == KEY
    os.chown(library, OTHER, OTHER)
    with pytest.raises(store.UntrustedLibraryError, match="not you, root or Python's owner"):
        store.load(library, KEY)
    os.chown(prefix, OTHER, OTHER)
    assert store.load(library, KEY).key == KEY


@pytest.mark.parametrize("mode", [0o775, 0o757])
def test_a_file_that_others_can_write(library, mode):
    library.chmod(mode)
    (link := library.parent / "links").mkdir()
    (link / library.name).symlink_to(library)
    for path in (library, link / library.name):
        with pytest.raises(store.UntrustedLibraryError, match=f"has mode {mode:o}"):
            store.load(path, KEY)
    with pytest.raises(store.UntrustedLibraryError):
        store.import_extension("_probes", library)


def test_a_pipe_does_not_block_the_import(tmp_path):
    os.mkfifo(pipe := tmp_path / READY.name)
    with pytest.raises(store.UntrustedLibraryError, match="not a regular file"):
        store.load(pipe, KEY)


def test_a_build_under_any_umask_can_be_loaded(installation):
    installation.use_compiler(library=shutil.copy(READY, installation.root))
    (installation.root / READY.name).chmod(0o777)
    report = installation.report("import os; os.umask(0)\n")
    assert report["active"]
    assert {path.stat().st_mode & 0o022 for path in installation.cache.glob("*.so")} == {0}


def test_a_bundled_library_may_be_as_open_as_its_package(installation):
    """An installer under umask 002 makes both writable by the group."""
    (folder := installation.sources / "_torch_dlpack_ext/lib").mkdir()
    Path(shutil.copy(READY, folder)).chmod(0o775)
    for mode, is_loaded in ((0o755, False), (0o775, True)):
        folder.parent.chmod(mode)
        assert installation.report(TORCH_DLPACK_EXT_NO_BUILD=1)["active"] == is_loaded


def test_the_file_that_was_judged_is_the_one_that_is_loaded(library, monkeypatch):
    """In a folder that all can write, the name may stand for another file a moment later."""
    library.parent.chmod(0o777)
    judge = store._name_to_load

    def judge_and_replace(path):
        name = judge(path)
        path.unlink()
        path.write_text("another user's file")
        return name

    monkeypatch.setattr(store, "_name_to_load", judge_and_replace)
    native = store.load(library, KEY)
    assert (native.key, native.__file__) == (KEY, str(library))


def test_macos_loads_by_the_real_name_also_from_an_open_folder(library, monkeypatch):
    """Homebrew's folders are writable by a group."""
    library.parent.chmod(0o775)
    assert store._name_to_load(library).startswith("/dev/fd/")
    monkeypatch.setattr(sys, "platform", "darwin")
    assert store._name_to_load(library) == str(library.resolve())


@needs_root
def test_another_users_record_of_a_failure_is_ignored(tmp_path):
    failure.record(failure.UnavailableError("a cause", "run this"), log := tmp_path / "key.log")
    assert failure.recorded(log).remedy == "run this"
    os.chown(failure.record_beside(log), OTHER, OTHER)
    assert failure.recorded(log) is None
