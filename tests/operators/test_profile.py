"""The profile, as a context manager and as a command."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import tvm_ffi
from torch import Tensor

from support import multiply_add_path, run
from support.operators import define, is_direct, python_frames_of
from support.special import Subclass
from torch_dlpack_ext import accelerate, profile
from torch_dlpack_ext._profile.ledger import Ledger, Outcome, read_ledgers

X = torch.ones(2)
NAP = 0.02
NO_RESULT = "(Tensor x) -> ()"
SCRIPT = """
import sys, torch
library = torch.library.Library("theirs", "FRAGMENT")
library.define("op(Tensor x) -> Tensor")
library.impl("op", lambda x: x * 2, "CPU")
if __name__ == "__main__":
    [torch.ops.theirs.op(torch.empty(0)) for _ in range(2997)]
    print(sys.argv[1:], [torch.ops.theirs.op(torch.ones(1)).item() for _ in range(3)])
    sys.exit(int(sys.argv[1]))
"""


def nap(x: Tensor) -> Tensor:
    time.sleep(NAP)
    return x * 2


def rows_of(result):
    return {row["operator"]: row for row in json.loads(result.to_json())["operators"]}


@pytest.fixture
def theirs():
    with torch.library._scoped_library("theirs", "FRAGMENT") as library:
        for name in ("impl", "registered", "outer", "compiled"):
            library.define(f"{name}(Tensor x) -> Tensor")
        library.impl("impl", nap, "CPU")
        library.impl("outer", lambda x: torch.ops.theirs.impl(x), "CPU")
        library.m.impl_t_t("compiled", "CPU")
        torch.library.register_kernel("theirs::registered", "cpu", nap, lib=library)
        torch.library.custom_op("theirs::custom", nap, mutates_args=())
        yield torch.ops.theirs


@pytest.mark.parametrize("name", ["impl", "registered", "custom"])
@pytest.mark.parametrize("is_accelerated", [False, True])
def test_it_tells_a_kernels_time_from_its_dispatch(theirs, name, is_accelerated):
    operator = getattr(theirs, name)
    with accelerate("theirs" if is_accelerated else "others"):
        operator(X)
        before = python_frames_of(lambda: operator(X))
        with profile() as result:
            results = [operator(X), operator.default(X), operator(X.as_subclass(Subclass))]
        operator(X)
        assert python_frames_of(lambda: operator(X)) == before
    (row,) = rows_of(result).values()
    assert [each.tolist() for each in results] == [[2, 2]] * 3
    assert (row["calls"], row["direct_share"]) == (3, pytest.approx(2 / 3))
    assert row["kernel_seconds"] >= 3 * NAP and row["dispatch_seconds"] < row["kernel_seconds"]
    assert "'x' is a Subclass" in row["reason"]
    assert ("sped up 2 of 3 calls." in str(result)) == is_accelerated


def test_nested_calls_threads_and_cpp_kernels(theirs):
    with profile() as result, ThreadPoolExecutor(2) as pool:
        list(pool.map(theirs.outer, [X] * 4))
        theirs.compiled(torch.ops.aten.neg(X))
    rows = rows_of(result)
    assert {name: row["calls"] for name, row in rows.items()} == {
        "theirs::outer": 4,
        "theirs::impl": 4,
        "theirs::compiled": 1,
        "aten::neg": 1,
    }
    assert (
        rows["theirs::outer"]["kernel_seconds"] < 4 * NAP <= rows["theirs::impl"]["kernel_seconds"]
    )
    assert not is_direct(theirs.outer, X)


def test_the_share_is_of_the_time_between_the_first_call_and_the_last(theirs):
    with profile() as result:
        time.sleep(1)
        start = time.perf_counter()
        theirs.impl(X), time.sleep(NAP), theirs.compiled(X)
        span = time.perf_counter() - start
    assert 2 * NAP <= json.loads(result.to_json())["run_seconds"] < span


def test_it_advises_only_a_namespace_that_saves_a_hundredth(theirs):
    cheap = torch.library.custom_op("cheap::op", lambda x: None, mutates_args=(), schema=NO_RESULT)
    cheap(X)
    with profile() as result:
        torch.ops.aten.neg(X)
        for _ in range(3000):
            cheap(X)
    assert "would save about" in str(result) and str(result).endswith("ACCELERATE=cheap")
    with profile() as result:
        cheap(X), time.sleep(1), cheap(X)
    assert str(result).endswith("less than 1% for any namespace.")


def test_for_cpp_kernels_it_gives_a_lower_bound_and_the_commands_that_measure():
    with profile() as result:
        for _ in range(3000):
            torch.ops.aten.alias.default(X)
    assert "at least" in str(result) and "time TORCH_DLPACK_EXT_ACCELERATE=aten python" in str(
        result
    )


def test_tracing_is_left_out():
    class Slow(torch.nn.Module):
        def forward(self, x):
            x = torch.ops.aten.sin.default(x)
            time.sleep(1)
            return torch.ops.aten.cos.default(x)

    with profile() as result:
        torch.ops.aten.neg(X)
        torch.export.export(Slow(), (X,), strict=False).module()(X)
    rows = rows_of(result)
    assert json.loads(result.to_json())["run_seconds"] < 1
    # Before torch 2.8, export makes some fake calls that nothing marks as part of a trace.
    names = ("neg", "sin", "cos") if torch.__version__ >= "2.8" else ("neg",)
    assert {rows[f"aten::{name}"]["calls"] for name in names} == {1}


def test_it_counts_bare_calls_by_the_kernels_name():
    path, echo = str(multiply_add_path()), tvm_ffi.get_global_func("testing.echo")
    nameless, before = tvm_ffi.convert(lambda _: None), vars(tvm_ffi.Module)["get_function"]
    with profile() as result:
        kernel = tvm_ffi.load_module(path).multiply_add
        assert [kernel(X, X, X).tolist() for _ in range(3)] == [[2, 2]] * 3
        echo(X), echo(b"bytes"), nameless(X)
    rows = rows_of(result)
    assert {
        name.partition(",")[0]: (row["calls"], row["direct_share"]) for name, row in rows.items()
    } == {
        "multiply_add": (3, 1),
        "testing.echo": (2, 0.5),
        "called in test_it_counts_bare_calls_by_the_kernels_name": (1, 1),
    }
    assert rows["testing.echo"]["reason"].endswith("the class bytes")
    assert (
        "multiply_add (tvm-ffi)" in str(result) and vars(tvm_ffi.Module)["get_function"] is before
    )


def test_it_counts_a_bare_call_while_another_thread_looks_up_a_name(monkeypatch):
    echo, names = tvm_ffi.get_global_func("testing.echo"), tvm_ffi.registry.list_global_func_names

    def names_after_a_call_elsewhere():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(echo, X).result()
        return names()

    with profile() as result:
        echo(X)
        monkeypatch.setattr(
            tvm_ffi.registry, "list_global_func_names", names_after_a_call_elsewhere
        )
        tvm_ffi.convert(lambda _: None)(X)
    assert rows_of(result)["testing.echo"]["calls"] == 2


def test_the_table_has_fifteen_rows_and_a_total():
    operators = [define(lambda x: None, schema=NO_RESULT) for _ in range(20)]
    with profile() as result:
        for operator in operators:
            operator(X)
    assert len(rows_of(result)) == 20
    assert str(result).splitlines()[16].split()[:4] == ["total", "of", "20", "20"]


def test_a_ledger_has_no_limit_and_a_small_one_is_small(tmp_path):
    Ledger(str(tmp_path)).row(Outcome("only", "ours"))[0] = 1
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1 << 17
    ledger = Ledger(str(tmp_path))
    for at in range(40_000):
        ledger.row(Outcome(str(at), "ours"))[0] = at
    rows = max((rows for _, rows in read_ledgers(str(tmp_path))), key=len)
    assert [(it.operator, row[0]) for it, row in rows] == [(str(at), at) for at in range(40_000)]


def test_our_own_operators_and_a_kernel_that_raises():
    python = define(lambda x: 1 / 0, schema="(Tensor x) -> ()")
    native = define(tvm_ffi.get_global_func("testing.nop"), schema="(Tensor x) -> ()")
    with profile() as result:
        native(X)
        with pytest.raises(ZeroDivisionError):
            python(X)
        with pytest.raises(RuntimeError, match="running already"), profile():
            pass
    assert [(row["calls"], row["direct_share"]) for row in rows_of(result).values()] == [(1, 1)] * 2
    assert python_frames_of(lambda: native(X)) == []


def test_a_compiled_function_runs_as_before(theirs):
    torch.library.register_fake("theirs::custom", torch.empty_like)
    function = torch.compile(lambda x: theirs.custom(x) + 1, backend="aot_eager", fullgraph=True)
    with profile() as result:
        assert function(X).tolist() == function(X).tolist() == [3, 3]
    assert rows_of(result)["theirs::custom"]["kernel_seconds"] >= 2 * NAP


def command(*arguments, folder):
    (folder / "my script.py").write_text(SCRIPT)
    (folder / "mine.py").write_text(SCRIPT)
    base = [sys.executable, "-m", "torch_dlpack_ext", "profile"]
    return run(*base, *arguments, cwd=folder, check=False)


def test_the_command_on_a_script(tmp_path):
    result = command("my script.py", "3", "--json", folder=tmp_path)
    lines = result.stdout.splitlines()
    assert (result.returncode, lines[0]) == (3, "['3', '--json'] [2.0, 2.0, 2.0]")
    assert lines[2].split()[:2] == ["theirs::op", "3,000"] and "100%" in lines[2]
    assert lines[-1] == "TORCH_DLPACK_EXT_ACCELERATE=theirs"


def test_the_command_on_a_module_that_fails(tmp_path):
    result = command("--json", "-o", "out.json", "-m", "mine", "three", folder=tmp_path)
    assert result.returncode == 1 and "invalid literal" in result.stderr
    assert json.loads((tmp_path / "out.json").read_text())["operators"][0]["calls"] == 3000


@pytest.mark.once
@pytest.mark.parametrize(("arguments", "words"), [((), "no program"), (("x.py",), "no file x.py")])
def test_the_command_without_a_program(tmp_path, arguments, words):
    result = command(*arguments, folder=tmp_path)
    assert result.returncode == 2 and words in result.stderr


AS_UNDER_PYTHON = """
import atexit, concurrent.futures, multiprocessing, os, pickle, sys
os.environ["OMP_NUM_THREADS"] = "1"
was_there = "torch" in sys.modules
import torch, tvm_ffi

class Answer:
    pass

def work():
    torch.ops.aten.neg(torch.ones(1))
    return Answer()

if __name__ == "__main__":
    atexit.register(lambda: print(len(pickle.dumps(Answer()))))
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(type(pool.submit(work).result()), was_there, torch.get_num_threads(), __file__)
    print(sys.path[:2], getattr(sys, "was_customized", False))
    tvm_ffi.load_module(sys.argv[1]).multiply_add(*torch.ones(3, 1))
"""


@pytest.mark.once
@pytest.mark.parametrize("autoload", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_the_program_runs_as_under_python(tmp_path, autoload):
    (tmp_path / "program.py").write_text(AS_UNDER_PYTHON)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.was_customized = True")
    program = ["program.py", multiply_add_path()]
    options = {"cwd": tmp_path, "PYTHONPATH": tmp_path, "TORCH_DEVICE_BACKEND_AUTOLOAD": autoload}
    profiled = run(
        sys.executable, "-m", "torch_dlpack_ext", "profile", "--json", *program, **options
    )
    *printed, last = profiled.stdout.splitlines()
    assert printed == run(sys.executable, *program, **options).stdout.splitlines()
    calls = {row["operator"]: row["calls"] for row in json.loads(last)["operators"]}
    assert calls == {"aten::neg": 1, "multiply_add": 1}


@pytest.mark.once
@pytest.mark.parametrize("start", [["-Om", "torch_dlpack_ext"], ["-O", "-mtorch_dlpack_ext"]])
def test_a_program_keeps_pythons_options_and_a_profile_of_its_own(tmp_path, start):
    (tmp_path / "own.py").write_text("""if True:
        import torch, torch_dlpack_ext
        with torch_dlpack_ext.profile() as own:
            torch.ops.aten.abs(torch.ones(1))
        torch.ops.aten.neg(torch.ones(1))
        print(__debug__, "aten::abs" in str(own), "aten::neg" in str(own))
    """)
    output = run(sys.executable, *start, "profile", "--json", "own.py", cwd=tmp_path).stdout
    printed, summary = output.splitlines()
    assert printed == "False True False"
    assert [row["operator"] for row in json.loads(summary)["operators"]] == ["aten::neg"]
