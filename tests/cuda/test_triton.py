"""accelerate("triton") changes nothing but the speed of a launch."""

import copy
import gc
import inspect
import json
import os
import random
import re
import sys
import weakref
from pathlib import Path

import pytest
import torch

from support import run_python
from support.gpu import needs_kernels, needs_nvidia
from tools import standin
from torch_dlpack_ext import accelerate, profile, status
from torch_dlpack_ext.conformance._raw import resident_bytes

if not torch.cuda.is_available():
    pytest.skip("needs CUDA", allow_module_level=True)
triton = pytest.importorskip("triton")

from support import triton_steps  # noqa: E402
from support.triton_kernels import counting_tritons_launches, make_kernels, record  # noqa: E402

pytestmark = needs_nvidia
needs_records = pytest.mark.skipif(not standin.is_active(), reason="only the stand-in records")
# From the text, since making the steps starts CUDA, which the forked tests must do themselves.
NAMES = re.findall(r'^ {8}"([^"]+)": ', Path(triton_steps.__file__).read_text(), re.M)


def run_both_ways(steps):
    """Returns, for each step, whether we made its launch."""

    def run():
        kernels = make_kernels()
        return [record(kernels, step) for step in steps]

    run()  # fills Triton's disk cache, since a compilation calls hooks that a load does not
    stock = run()
    with accelerate("triton"):
        ours = run()
    for at, (theirs, mine) in enumerate(zip(stock, ours, strict=True)):
        assert mine[0] == theirs[0] and not theirs[1], f"step {at}"
    return [is_taken for _, is_taken in ours]


@needs_records
@pytest.mark.parametrize("name", NAMES)
def test_two_launches_that_differ_in(name):
    first, second, is_taken = triton_steps.make_pairs()[name]
    taken = run_both_ways([first] * 3 + [second] * 4 + [first])
    assert taken[2]
    assert taken[6] == is_taken or name in (
        "changed source",
        "cleared caches",
        "changed configurations",
    )


@needs_records
@pytest.mark.parametrize("seed", range(int(os.environ.get("TRITON_PROGRAMS", "3"))))
def test_a_seeded_program(seed):
    choose, pairs = random.Random(seed), [*triton_steps.make_pairs().values()]
    steps = [step for *pair, _ in choose.sample(pairs, 30) for step in pair]
    assert sum(run_both_ways(choose.choices(steps, k=600))) > 100


@needs_records
def test_memory_does_not_grow_with_launches_or_with_the_values_of_an_int():
    def launch(numbers):
        for number in numbers:
            kernels.loose[lambda _: (1,)](x, number, number)
            kernels.fixed[1,](x, x, number % 100_000)
        return resident_bytes(), sys.getrefcount(x)

    kernels, x = make_kernels(), torch.empty(4, device="cuda")
    with accelerate("triton"):
        before, after = launch(range(10_000)), launch(range(500_000))
    assert after[0] - before[0] < 1 << 20 and after[1] == before[1]


def test_we_keep_no_kernel_and_no_tensor_alive():
    kernels, x = make_kernels(), torch.empty(4, device="cuda")
    with accelerate("triton"):
        compiled = [kernels.takes[1,](x) for _ in range(4)][-1]
        watched = [weakref.ref(each) for each in (compiled, kernels.takes, x)]
        make_kernels()  # Triton's registry keeps the latest function of each name
        del kernels, x, compiled
        gc.collect()
        assert [each() for each in watched] == [None] * 3


def test_a_kernel_with_its_grid_is_its_own_copy():
    with accelerate("triton"):
        launch = make_kernels().takes[1,]
    assert copy.deepcopy([launch]) == [copy.copy(launch)] == [launch]
    assert launch.__name__ == "<lambda>"


@needs_records
def test_tensors_are_told_apart_where_ints_are_not(monkeypatch):
    from triton.runtime import jit

    def specialise(backend, value, *flags):
        return own(backend, 2 if type(value) is int else value, *flags)

    if (own := getattr(jit, "native_specialize_impl", None)) is None:
        pytest.skip("Triton 3.5 specialises in Python")
    monkeypatch.setattr(jit, "native_specialize_impl", specialise)
    first, second, _ = triton_steps.make_pairs()["aligned tensor"]
    assert run_both_ways([first] * 3 + [second] * 3)[-1]


def test_a_placeholder_for_triton_is_left_alone():
    code = """
        import sys, types, torch_dlpack_ext as ours
        sys.modules["triton"] = types.ModuleType("triton")
        ours.accelerate("triton")
        print(ours.status().triton)
    """
    assert "(no version) differs" in run_python(code).stdout


def test_the_profile_tells_a_launch_from_one_in_its_grid_function():
    kernels, x = make_kernels(), torch.empty(4, device="cuda")
    with profile() as result:
        for _ in range(10):
            kernels.fixed[lambda _: kernels.takes[1,](x) and (1,)](x, x, 4)
    rows = json.loads(result.to_json())["operators"]
    assert {row["operator"]: row["calls"] for row in rows} == {"scale": 10, "takes": 10}


def test_undo_puts_triton_back():
    def methods():
        classes = (*triton.JITFunction.__mro__, triton.runtime.Autotuner)
        return [id(value) for each in classes for value in vars(each).values()]

    kernels, x, before = make_kernels(), torch.empty(4, device="cuda"), methods()
    with accelerate("triton") as handle:
        with accelerate("triton"):
            launch = kernels.takes[1,]
        assert "Triton's launches" in handle.taken and status().triton is None
        assert methods() != before and [launch(x) for _ in range(3)]
    with counting_tritons_launches() as runs:
        launch(x)
    assert methods() == before and runs and "has not been called" in status().triton


@pytest.mark.parametrize("is_on", [False, True])
def test_the_profile_counts_launches_by_the_kernels_name(is_on):
    kernels, x = make_kernels(), torch.empty(4, device="cuda")
    pinned, before = torch.empty(4).pin_memory(), vars(triton.JITFunction)["run"]
    with profile() as result, accelerate("triton" if is_on else "others"):
        for _ in range(500):
            kernels.tunes[1,](x, x, 4)
            kernels.takes[1,](pinned)
            compiled = kernels.takes[1,](x)
    summary = json.loads(result.to_json())
    rows = {row["operator"]: row for row in summary["operators"]}
    assert (rows["scale"]["calls"], rows["takes"]["calls"]) == (500, 1000)
    assert rows["scale"]["direct_share"] > 0.99 and 0.49 < rows["takes"]["direct_share"] <= 0.5
    assert "no plain tensor on the current GPU" in rows["takes"]["reason"]
    assert summary["setting"] == (None if is_on else "TORCH_DLPACK_EXT_ACCELERATE=triton")
    assert vars(triton.JITFunction)["run"] is before and inspect.isbuiltin(compiled.run.launch)


def test_a_changed_function_is_left_alone(monkeypatch):
    own = triton.JITFunction.run
    monkeypatch.setattr(triton.JITFunction, "run", wrapper := lambda *a, **k: own(*a, **k))
    with accelerate("triton") as handle:
        assert triton.JITFunction.run is wrapper and "has replaced a function" in status().triton
        assert handle.skipped["Triton's launches"] == status().triton


def test_a_changed_constant_in_its_source_is_noticed(monkeypatch):
    from torch_dlpack_ext._triton import known

    assert known.digest() in known.KNOWN
    read = known.inspect.getsource
    monkeypatch.setattr(known.inspect, "getsource", lambda it: read(it).replace("> 2", "> 3"))
    assert known.digest() not in known.KNOWN


def test_the_variable_takes_effect_when_the_program_imports_triton():
    code = """
        import sys, torch
        assert "triton" not in sys.modules
        finders = len(sys.meta_path)
        from support.triton_kernels import counting_tritons_launches, make_kernels
        kernels, x = make_kernels(), torch.empty(4, device="cuda")
        with counting_tritons_launches() as runs:
            for _ in range(10):
                kernels.takes[1,](x)
        print(len(runs), finders - len(sys.meta_path))
    """
    assert run_python(code, TORCH_DLPACK_EXT_ACCELERATE="triton").stdout == "2 1\n"


def test_python_may_end_while_daemon_threads_launch():
    code = """
        import threading, time, torch
        from support.triton_kernels import make_kernels
        kernels, x = make_kernels(), torch.empty(4, device="cuda")
        def work():
            while True:
                kernels.fixed[lambda _: (1,)](x, x, 4)
        kernels.fixed[1,](x, x, 4)
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.3)
    """
    assert run_python(code, TORCH_DLPACK_EXT_ACCELERATE="triton").stderr == ""


@pytest.mark.parametrize("form", ["inside", "made before", "tuned", "guessed", "triton_op"])
def test_the_compiler_gets_the_same_graph(form):
    def graph_of():
        def inside(x, out):
            kernels.scale[1,](x, out, 4)

        def wrapped(x: torch.Tensor, out: torch.Tensor) -> None:
            torch.library.wrap_triton(kernels.scale)[1,](x, out, 4)

        def keep(graph, _):
            graphs.append([str(node.target) for node in graph.graph.nodes])
            return lambda *_: ()

        kernels, graphs, x = make_kernels(), [], torch.empty(4, device="cuda")
        launch = kernels.scale[1,]
        operator = torch.library.triton_op("test::scale", wrapped, mutates_args=["out"])
        step = {
            "inside": inside,
            "made before": lambda x, out: [launch(x, out, 4)].clear(),
            "tuned": lambda x, out: [kernels.fixed[1,](x, out, 4)].clear(),
            "guessed": lambda x, out: [kernels.guesses[1,](x, out, 4)].clear(),
            "triton_op": lambda x, out: operator(x, out),
        }[form]
        for _ in range(3):
            step(x, torch.empty_like(x))
        torch._dynamo.reset()
        torch.compile(step, backend=keep, fullgraph=True)(x, torch.empty_like(x))
        return graphs

    stock = graph_of()
    with accelerate("triton"):
        assert graph_of() == stock and re.search("triton|test.scale", str(stock))


@needs_records
def test_a_launch_in_a_capture_gets_its_stream():
    def captured(kernels):
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side):
            return plain(kernels)

    plain, side = triton_steps.make_pairs()["stream"][0], torch.cuda.Stream()
    assert run_both_ways([plain] * 3 + [captured])[-1]


@needs_kernels
@pytest.mark.parametrize("name", ["scale", "tunes", "guesses"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_real_kernels_give_the_same_values(name, dtype):
    def results():
        kernel, found = getattr(make_kernels(), name), []
        for start, count in [(0, 1), (0, 16), (1, 16), (0, 1000), (3, 77)] * 4:
            out = torch.zeros_like(x[start : start + count])
            kernel[lambda given: (triton.cdiv(given["count"], given["BLOCK"]),)](
                x[start:], out, count
            )
            found.append(torch.equal(out, 2 * x[start : start + count]))
        return found

    x = torch.arange(1024, device="cuda").to(dtype)
    assert all(results())
    with accelerate("triton"), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        assert all(results())
