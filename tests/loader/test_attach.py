"""What install() and uninstall() do with whatever they find on torch.Tensor."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from _torch_dlpack_ext import library, store
from _torch_dlpack_ext.tables import LEGACY_NAME, STANDARD_NAME, address_of, as_capsule
from support import STOCK_OWNER, capsule_of, echo, run_python
from torch_dlpack_ext import exchange_api, install, status, uninstall
from torch_dlpack_ext.conformance._raw import Foreign, Table

OURS = address_of(exchange_api())
_OTHER_TABLE = Table(major=1, minor=2)
OTHER = ctypes.addressof(_OTHER_TABLE)
FORMS = pytest.mark.parametrize("form", [int, as_capsule], ids=["int", "capsule"])
NAMES = pytest.mark.parametrize("name", [STANDARD_NAME, LEGACY_NAME])


def attributes():
    return [vars(torch.Tensor).get(name) for name in (STANDARD_NAME, LEGACY_NAME)]


def test_import_sets_a_capsule_and_an_int():
    capsule, number = attributes()
    assert '"dlpack_exchange_api"' in repr(capsule)
    assert (type(number), number) == (int, address_of(capsule))
    state = status()
    assert (state.active, state.owner, state.version) == (True, "torch_dlpack_ext", (1, 3))
    assert (state.reason, state.remedy, state.protocol) == (None, None, True)


def test_exported_function_gives_the_table():
    function = ctypes.CDLL(status().library).TorchDLPackExchangeAPIPtr
    function.restype = ctypes.c_void_p
    assert function() == OURS


def test_both_directions_are_repeatable():
    for _ in range(2):
        uninstall()
        uninstall()
        assert (status().owner, attributes()[1]) == (STOCK_OWNER, None)
        assert "install()" in status().remedy
        install()
        assert install().active
        assert attributes()[1] == OURS


def test_a_consumer_keeps_using_the_table_after_uninstall():
    install(protocol=False)  # so that tvm-ffi makes its own calls, and caches the table
    echo(torch.ones(1))
    uninstall()
    assert echo(torch.arange(3)).tolist() == [0, 1, 2]
    with pytest.raises(BufferError, match="resolve_conj"):
        echo(torch.tensor([1j]).conj())


@FORMS
@NAMES
@pytest.mark.parametrize("has_library", [True, False])
def test_another_table_stays_and_gets_the_standard_form(name, form, has_library, monkeypatch):
    uninstall()
    setattr(torch.Tensor, name, form(OTHER))
    before = attributes()
    if not has_library:
        monkeypatch.setattr(library, "loaded", None)
        monkeypatch.setattr(store, "libraries_in", lambda folder: [])
        monkeypatch.setenv("TORCH_DLPACK_EXT_NO_BUILD", "1")
        with pytest.warns(RuntimeWarning, match="forbids a build"):
            install(force=True)
    state = install()
    assert (state.active, state.owner, state.version) == (False, "other", (1, 2))
    assert '"dlpack_exchange_api"' in repr(attributes()[0])
    assert address_of(attributes()[0]) == OTHER
    assert ("force=True" in state.remedy) == has_library
    uninstall()
    assert attributes() == before


@NAMES
def test_force_replaces_another_table_until_uninstall(name):
    uninstall()
    setattr(torch.Tensor, name, OTHER)
    before = attributes()
    install()
    assert install(force=True).active
    assert attributes()[1] == OURS
    uninstall()
    assert attributes() == before


def test_uninstall_leaves_a_later_table():
    setattr(torch.Tensor, STANDARD_NAME, as_capsule(OTHER))
    uninstall()
    assert address_of(exchange_api()) == OTHER


@pytest.mark.parametrize("junk", [0, 8, -1, 2**70, "table", True], ids=repr)
def test_junk_on_the_type_crashes_nothing(junk):
    uninstall()
    setattr(torch.Tensor, STANDARD_NAME, junk)
    assert (install().owner, status().version) == ("other", None)
    assert install(force=True).active


@FORMS
@NAMES
def test_exchange_api_reads_either_name_and_form(name, form):
    for bases in ((), (torch.Tensor,)):
        own = type("Own", bases, {name: form(OTHER)})
        for cls in (own, type("Derived", (own,), {})):
            assert '"dlpack_exchange_api"' in repr(exchange_api(cls))
            assert address_of(exchange_api(cls)) == OTHER


def test_exchange_api_of_types_without_their_own():
    assert exchange_api(list) is None
    assert address_of(exchange_api(torch.nn.Parameter)) == OURS


def test_exchange_api_refuses_what_is_malformed():
    for table, words in ((0, "address is 0"), (capsule_of(Foreign()), "named b'dltensor_")):
        with pytest.raises(ValueError, match=words):
            exchange_api(type("Own", (), {STANDARD_NAME: table}))
    with pytest.raises(TypeError, match=r"pass type\(obj\)"):
        exchange_api(torch.ones(1))


def test_shared_ctypes_prototypes_stay():
    code = f"""
        import ctypes, torch, torch_dlpack_ext
        torch_dlpack_ext.exchange_api(type("Own", (), {{"{LEGACY_NAME}": 8}}))
        torch_dlpack_ext.install(force=True, protocol=True)
        functions = [f for f in vars(ctypes.pythonapi).values() if isinstance(f, ctypes._CFuncPtr)]
        print([f.__name__ for f in functions if f.argtypes or f.restype is not ctypes.c_int])
    """
    assert run_python(code).stdout == "[]\n"


def test_disable_leaves_torch_untouched():
    code = f"""
        import torch
        before = dict(vars(torch.Tensor))
        import torch_dlpack_ext as ours
        state = ours.install(force=True, protocol=True)
        assert before == dict(vars(torch.Tensor)) and "{LEGACY_NAME}" not in before
        print(state.owner, state.library, state.reason)
    """
    output = run_python(code, TORCH_DLPACK_EXT_DISABLE=1).stdout
    assert output == f"{STOCK_OWNER} None TORCH_DLPACK_EXT_DISABLE=1 is set\n"


def test_status_while_other_threads_install():
    def toggle():
        for _ in range(300):
            install(protocol=True)
            uninstall()

    uninstall()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor() as pool:
        toggling = [pool.submit(toggle) for _ in range(2)]
        while not all(job.done() for job in toggling):
            state = status()
            assert state.active == state.protocol
        for job in toggling:
            job.result()


def test_status_names_an_untested_torch(monkeypatch):
    assert status().caution is None
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert "torch 2.99.0 is newer than any" in status().caution
