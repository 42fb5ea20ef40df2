"""When we make tvm-ffi's calls, and when we leave them to it."""

import ctypes
import inspect
from unittest import mock

import pytest
import torch
import tvm_ffi

import torch_dlpack_ext
from _torch_dlpack_ext import library, tvm_ffi_calls
from support import needs_torch, run_python, search_path
from support.extras import release
from support.taken import is_taken

X = torch.ones(2)
NOTHING = tvm_ffi.get_global_func("testing.nop")
NOTHING(X)  # the first call may be tvm-ffi's own
REPORT = """
import sys, torch, tvm_ffi
function, x = tvm_ffi.get_global_func("testing.nop"), torch.ones(1)
function(x)
assert "torch_dlpack_ext" not in sys.modules
from support.taken import is_taken
print(is_taken(function, x))
"""


def subclass(**attributes):
    function = type("Own", (tvm_ffi.Function,), attributes)()
    function.__move_handle_from__(tvm_ffi.get_global_func("testing.nop"))
    return function


def call_slot(cls):
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    return get(("PyType_GetSlot", ctypes.pythonapi))(cls, 50)  # Py_tp_call


@needs_torch("2.5")  # which loads us by itself
@pytest.mark.parametrize(
    "start",
    [
        "import tvm_ffi",
        "import torch; torch.to_dlpack(torch.ones(1)); import tvm_ffi",
        """
        import sys, threading, torch
        thread = threading.Thread(target=__import__, args=["tvm_ffi"])
        thread.start()
        while thread.is_alive():
            torch.to_dlpack(torch.ones(1))
        """,
    ],
    ids=["before", "after", "on another thread"],
)
def test_a_program_need_not_import_us(start):
    result = run_python(inspect.cleandoc(start) + REPORT)
    assert (result.stdout, result.stderr) == ("True\n", "")


def test_we_never_import_it():
    code = """
        import sys, torch, torch_dlpack_ext
        torch_dlpack_ext.to_dlpack(torch.ones(1))
        print(torch_dlpack_ext.status().tvm_ffi, "tvm_ffi" in sys.modules)
    """
    assert run_python(code).stdout == "None False\n"


@needs_torch("2.5")
def test_the_switch_of_the_native_methods_takes_it_off():
    assert run_python(REPORT, TORCH_DLPACK_EXT_PROTOCOL=0).stdout == "False\n"


@pytest.mark.parametrize(
    "take_off", [torch_dlpack_ext.uninstall, lambda: torch_dlpack_ext.install(protocol=False)]
)
def test_it_comes_off_and_goes_on_again(take_off):
    def calls_base(self, *values):
        return tvm_ffi.Function.__call__(self, *values)

    earlier = [NOTHING, subclass(), subclass(__call__=calls_base)]
    assert all(is_taken(function, X) for function in earlier)
    ours = call_slot(tvm_ffi.Function)
    take_off()
    functions = [*earlier, subclass()]
    assert not any(is_taken(function, 1) for function in functions)
    assert ours not in [call_slot(type(function)) for function in functions]
    assert "not both attached" in torch_dlpack_ext.status().tvm_ffi
    torch_dlpack_ext.install()
    assert all(is_taken(function, X) for function in [*functions, subclass()])
    assert torch_dlpack_ext.status().tvm_ffi is None


def test_a_class_with_another_table_is_left_to_tvm_ffi():
    from torch_dlpack_ext.conformance._raw import Table

    copy = Table.from_buffer_copy(Table.of(torch.Tensor))
    attributes = {"__dlpack_c_exchange_api__": ctypes.addressof(copy)}
    assert not is_taken(NOTHING, X.as_subclass(type("Own", (torch.Tensor,), attributes)))


@pytest.mark.parametrize(
    "damage",
    [
        mock.patch.object(tvm_ffi_calls, "_field", lambda *_: 1),
        mock.patch.object(tvm_ffi_calls, "_SYMBOLS", ("TVMFFIIsGone",)),
        mock.patch.object(tvm_ffi_calls, "_judge", lambda *_: 0),
    ],
    ids=["layout", "symbol", "class"],
)
def test_a_failed_self_test_leaves_tvm_ffi_as_it_was(damage):
    torch_dlpack_ext.uninstall()
    own, library._tvm_ffi_problem = call_slot(tvm_ffi.Function), None
    with damage:
        torch_dlpack_ext.install()
    assert "self-test failed" in torch_dlpack_ext.status().tvm_ffi
    assert call_slot(tvm_ffi.Function) == own and torch_dlpack_ext.status().active


@pytest.mark.once
def test_an_unknown_release_is_left_alone():
    code = """
        import torch_dlpack_ext, tvm_ffi
        from support.taken import is_taken
        print(is_taken(tvm_ffi.get_global_func("testing.nop")), torch_dlpack_ext.status().tvm_ffi)
    """
    folder = release("apache-tvm-ffi==0.1.8.post2")
    said = run_python(code, PYTHONPATH=search_path(folder)).stdout
    assert said.startswith("False we know") and "0.1.8.post2" in said


def test_the_first_call_may_be_inside_a_compiled_function():
    code = """
        import torch, torch_dlpack_ext, tvm_ffi
        from support.taken import is_taken
        torch._dynamo.config.error_on_recompile = True
        function, graphs = tvm_ffi.get_global_func("testing.nop"), []

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
        def step(x):
            function(x + 1, torch.float16, torch.bfloat16)
            return x * 2 * torch.compiler.is_compiling()

        print(step(torch.ones(1)).item(), len(graphs), is_taken(function, torch.ones(1)))
    """
    assert run_python(code).stdout == "2.0 2 True\n"


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_the_first_call_may_be_inside_a_trace():
    code = """
        import torch, torch_dlpack_ext, tvm_ffi
        function = tvm_ffi.get_global_func("testing.nop")
        traced = torch.jit.trace(lambda x: function(x) or x * 2, torch.ones(1))
        print(torch_dlpack_ext.status().tvm_ffi, str(traced.graph).count("aten::"))
    """
    assert run_python(code).stdout == "None 1\n"


def test_our_python_half_may_be_imported_again():
    code = """
        import sys, tvm_ffi, torch_dlpack_ext
        for name in [name for name in sys.modules if "torch_dlpack_ext" in name]:
            del sys.modules[name]
        import torch_dlpack_ext
        print(tvm_ffi.get_global_func("testing.echo")(b"left to tvm-ffi"))
    """
    assert "left to tvm-ffi" in run_python(code).stdout


@needs_torch("2.10")  # which has a table of its own
def test_uninstalling_before_the_first_call_leaves_no_trace():
    code = """
        import torch, tvm_ffi, torch_dlpack_ext
        torch_dlpack_ext.uninstall()
        print(tvm_ffi.get_global_func("testing.nop")(torch._neg_view(torch.ones(1))))
    """
    assert run_python(code).stdout == "None\n"
