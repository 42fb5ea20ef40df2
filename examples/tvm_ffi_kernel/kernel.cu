// The demo's kernel for a GPU. It runs on the caller's current stream, and its output comes from
// the caller's allocator, so it also works on a side stream and inside a CUDA graph.
#include <cuda_runtime.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/extra/cuda/device_guard.h>
#include <tvm/ffi/function.h>

namespace {

namespace ffi = tvm::ffi;

__global__ void multiply_add_kernel(const float* a, const float* b, const float* c, float* out,
                                    int64_t count) {
  const int64_t at = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (at < count) out[at] = a[at] * b[at] + c[at];
}

const float* floats(const ffi::TensorView& tensor, const ffi::TensorView& like) {
  constexpr DLDataType kFloat32{kDLFloat, 32, 1};
  if (tensor.dtype() != kFloat32 || !tensor.IsContiguous() || tensor.numel() != like.numel() ||
      tensor.device().device_type != kDLCUDA ||
      tensor.device().device_id != like.device().device_id) {
    TVM_FFI_THROW(ValueError) << "expected contiguous float32 tensors of one size on one GPU";
  }
  return static_cast<const float*>(tensor.data_ptr());
}

// a * b + c
ffi::Tensor multiply_add(ffi::TensorView a, ffi::TensorView b, ffi::TensorView c) {
  const float* inputs[] = {floats(a, a), floats(b, a), floats(c, a)};
  const DLDevice device = a.device();
  ffi::Tensor out = ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, a.shape(), a.dtype(), device);
  if (a.numel() == 0) return out;
  constexpr int kThreads = 256;
  const auto blocks = static_cast<unsigned>((a.numel() + kThreads - 1) / kThreads);
  const auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device.device_id));
  const ffi::CUDADeviceGuard on_device(device.device_id);
  multiply_add_kernel<<<blocks, kThreads, 0, stream>>>(
      inputs[0], inputs[1], inputs[2], static_cast<float*>(out.data_ptr()), a.numel());
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    TVM_FFI_THROW(RuntimeError) << "the launch failed: " << cudaGetErrorString(error);
  }
  return out;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(multiply_add, multiply_add);
