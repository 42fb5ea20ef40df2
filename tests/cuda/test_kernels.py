"""Real kernels: the example's, and CuPy's."""

import pytest
import torch
import tvm_ffi

import torch_dlpack_ext
from support import NATIVE
from support.extras import require_program
from support.gpu import DEVICES, FRESH, being_written, needs_kernels, needs_nvidia
from support.taken import assert_bare_calls_are_as_on_stock_torch
from tools import cxx

pytestmark = needs_nvidia


@pytest.fixture
def multiply_add():
    require_program("nvcc")
    flags = [flag.replace("-isystem", "-isystem=") for flag in cxx.tvm_ffi_flags()]
    source = cxx.ROOT / "examples/tvm_ffi_kernel/kernel.cu"
    library = cxx.build([source], ["-shared", "-Xcompiler=-fPIC", *flags], "nvcc")
    return tvm_ffi.load_module(str(library)).multiply_add


@pytest.mark.skipif(not DEVICES, reason="needs CUDA")
def test_bare_calls_get_the_streams_that_they_do_on_stock_torch():
    streams = assert_bare_calls_are_as_on_stock_torch(BARE_CALLS_DEVICE="cuda")["streams"]
    assert "first" in str(streams[0]) and "first" not in str(streams[1])


def test_the_example_compiles_and_checks_its_arguments(device, multiply_add):
    empty, small = torch.empty(0, device=device), torch.empty(2, device=device)
    assert multiply_add(empty, empty, empty).device == device
    with pytest.raises(ValueError, match="one size on one GPU"):
        multiply_add(small, small, empty)


@needs_kernels
def test_the_example_on_a_side_stream(device, side, multiply_add):
    values = being_written(side).float()
    assert multiply_add(values, values, values).tolist() == [v * v + v for v in FRESH]


@needs_kernels
def test_the_example_in_a_graph(device, side, multiply_add):
    values, graph = torch.ones(1000, device=device), torch.cuda.CUDAGraph()
    multiply_add(values, values, values)  # loads the kernel
    with torch.cuda.graph(graph, stream=side):
        result = multiply_add(values, values, values)
    values.fill_(3)
    graph.replay()
    assert result.tolist() == [12] * 1000


@pytest.fixture
def scale_():
    require_program("nvcc")
    flags = [
        f"-Xcompiler={flag}" if flag.startswith("-f") else flag.replace("-isystem", "-isystem=")
        for flag in ("-fPIC", *cxx.nanobind_flags())
    ]
    sources = [cxx.ROOT / "examples/typed/scale.cu", cxx.nanobind_runtime(["-O0"])]
    return cxx.load_module("scale", cxx.build(sources, ["-shared", *flags], "nvcc")).scale_


def test_the_typed_example_compiles_and_checks_its_arguments(device, scale_):
    scale_(torch.empty(0, dtype=torch.half, device=device), 2)
    with pytest.raises(TypeError, match="must have float32 or float16"):
        scale_(torch.empty(1, dtype=torch.double, device=device), 2)


@needs_kernels
def test_the_typed_example_on_a_side_stream(device, side, scale_):
    scale_(values := being_written(side).half(), 2)
    assert values.tolist() == [2 * v for v in FRESH]


@needs_kernels
@pytest.mark.parametrize("protocol", [True, False], ids=["native", "stock"])
def test_cupy_in_both_directions(device, side, protocol):
    cupy = pytest.importorskip("cupy")
    torch_dlpack_ext.install(protocol=protocol)
    with cupy.cuda.Device(device.index), cupy.cuda.Stream(non_blocking=True) as stream:
        doubled = cupy.from_dlpack(being_written(side)) * 2
        assert torch_dlpack_ext.from_dlpack(doubled).tolist() == [2 * v for v in FRESH]
        assert torch_dlpack_ext.from_dlpack(doubled[::-1]).tolist() == [2 * v for v in FRESH]
        assert cxx.module(NATIVE / "kit_streams.cpp").stream_of_call(doubled, doubled) == stream.ptr
