"""A library is loaded only into the torch that it was built for."""

import shutil
from pathlib import Path

import pytest
import torch

import torch_dlpack_ext
from _torch_dlpack_ext import fingerprint, settings, store
from _torch_dlpack_ext.find import Search
from support import STOCK_OWNER, run_python
from support.special import CONTEXTS

KEY = fingerprint.key()
READY = Path(torch_dlpack_ext.status().library)
OTHER_ABI = not torch.compiled_with_cxx11_abi()


def fresh_key():
    fingerprint.key.cache_clear()
    return fingerprint.key()


@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("torch.__version__", f"{torch.__version__}.vendor1"),
        ("torch.version.git_version", "0" * 40),
        ("torch.version.debug", True),
        ("torch.version.cuda", "99.0"),
        ("torch.version.hip", "99.0"),
        ("torch.compiled_with_cxx11_abi", lambda: OTHER_ABI),
        ("_torch_dlpack_ext.fingerprint.EXTENSION_SUFFIXES", [".cpython-399-riscv64.so"]),
        ("sys.platform", "plan9"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_key_covers(target, value, monkeypatch):
    assert fresh_key() == KEY
    monkeypatch.setattr(target, value)
    assert fresh_key() != KEY


def test_key_covers_torchs_binaries_but_not_their_place(tmp_path, monkeypatch):
    real = Path(fingerprint._loaded_library_dir(Path(torch.__file__).parent))
    (tmp_path / "lib").mkdir()
    for name in ("libtorch_cpu.so", "libtorch_python.so"):
        (tmp_path / "lib" / name).symlink_to(real / name)
    copy = Path(shutil.copy(real / "libc10.so", tmp_path / "lib"))
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    assert fresh_key() == KEY
    content = bytearray(copy.read_bytes())
    content[0x280] ^= 1
    copy.write_bytes(content)
    assert fresh_key() != KEY


def test_key_covers_our_sources_but_not_their_place(tmp_path, monkeypatch):
    sources = shutil.copytree(settings.SOURCE_DIR, tmp_path / "csrc")
    monkeypatch.setattr(fingerprint, "SOURCE_DIR", sources)
    assert fresh_key() == KEY
    with (sources / "include/dlx/core/view.h").open("a") as header:
        header.write("\n")
    assert fresh_key() != KEY


def test_a_renamed_library_is_not_loaded(tmp_path):
    renamed = store.publish(Path(shutil.copy(READY, tmp_path)), tmp_path, "torch9-0")
    with pytest.raises(store.UnusableLibraryError, match="built for another torch"):
        store.load(renamed, "torch9-0")


def ignore(*_):
    pass


DISAGREEMENTS = [
    ("the shape", torch.Tensor, "numel", lambda self: 5),
    ("data", torch.Tensor, "data_ptr", lambda self: 64),
    ("the offset", torch.Tensor, "storage_offset", lambda self: 0),
    ("strides", torch.Tensor, "stride", lambda self, axis: 1),
    ("a dtype", torch, "bfloat16", torch.float16),
    ("the conjugate or negative bit", torch._C, "_set_conj", ignore),
    ("the conjugate or negative bit", torch._C, "_set_neg", ignore),
    ("copy-on-write", torch.Tensor, "_lazy_clone", lambda self: self.detach()),
    ("the storage's size", torch.UntypedStorage, "resize_", ignore),
]


@pytest.mark.parametrize("case", DISAGREEMENTS, ids=lambda case: case[2])
def test_the_self_test_notices_a_torch_that_disagrees(monkeypatch, case):
    monkeypatch.setattr(*case[1:])
    with pytest.raises(store.UnusableLibraryError, match=f"torch disagrees about {case[0]}"):
        store.load(READY, KEY)


def test_torchs_table_stays_after_a_failed_self_test():
    code = """
        import torch
        torch.Tensor.storage_offset = lambda self: 0
        from _torch_dlpack_ext import hook, attach, library, tables
        hook.autoload()
        print(attach.owner_of(tables.attribute_of(torch.Tensor), None), library.failure)
    """
    said = run_python(code, TORCH_DEVICE_BACKEND_AUTOLOAD=0).stdout
    assert said.startswith(f"{STOCK_OWNER} ") and "disagrees about the offset" in said


@pytest.mark.parametrize("context", CONTEXTS)
def test_the_self_test_passes_whatever_mode_is_active(context):
    assert CONTEXTS[context](lambda: store.load(READY, KEY)).key == KEY


def test_the_package_comes_before_the_cache(tmp_path, monkeypatch):
    bundled, cache = tmp_path / "bundled", tmp_path / "cache"
    for folder in (bundled, cache):
        folder.mkdir()
        shutil.copy(READY, folder)
    monkeypatch.setattr(settings, "BUNDLED_DIR", bundled)
    monkeypatch.setenv("TORCH_DLPACK_EXT_CACHE_DIR", str(cache))
    assert Path(Search(KEY).native.__file__).parent == bundled
    (bundled / READY.name).rename(bundled / "torch1_0-0.0.so")
    assert Path(Search(KEY).native.__file__).parent == cache
    assert Search(KEY).contents[bundled] == "only other builds (torch1_0)"


@pytest.mark.parametrize(
    ("platform", "variables", "expected"),
    [
        ("linux", {}, "/home/a/.cache/torch_dlpack_ext"),
        ("linux", {"XDG_CACHE_HOME": "/x"}, "/x/torch_dlpack_ext"),
        ("linux", {"XDG_CACHE_HOME": "relative"}, "/home/a/.cache/torch_dlpack_ext"),
        ("linux", {"TORCH_DLPACK_EXT_CACHE_DIR": "~/mine", "XDG_CACHE_HOME": "/x"}, "/home/a/mine"),
        ("darwin", {}, "/home/a/Library/Caches/torch_dlpack_ext"),
        ("win32", {"LOCALAPPDATA": "/local"}, "/local/torch_dlpack_ext"),
    ],
)
def test_cache_folder(platform, variables, expected, monkeypatch):
    monkeypatch.setattr("os.environ", {"HOME": "/home/a", **variables})
    monkeypatch.setattr("sys.platform", platform)
    assert settings.cache_dir() == Path(expected)
