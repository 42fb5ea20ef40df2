"""tvm-ffi takes and returns a CUDA tensor on a side stream of the last device."""

import torch

import torch_dlpack_ext

# isort: split
import tvm_ffi

device = torch.device("cuda", torch.cuda.device_count() - 1)
side = torch.cuda.Stream(device)
seen = []


@tvm_ffi.convert
def kernel(tensor: tvm_ffi.Tensor) -> tvm_ffi.Tensor:
    seen.append(tvm_ffi.get_raw_stream(tensor.device))
    return tensor


with torch.cuda.stream(side):
    source = torch.arange(4).to(device)
    result = kernel(source.clone())
    assert (type(result), result.tolist(), seen) == (torch.Tensor, [0, 1, 2, 3], [side.cuda_stream])

print(
    f"On {torch.cuda.get_device_name(device)!r}, through {torch_dlpack_ext.status().owner}'s table:"
)
print(
    f"tvm-ffi ran on the side stream {seen[0]:#x} and returned {result.tolist()} on {result.device}"
)
