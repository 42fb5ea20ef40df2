// tvm-ffi kernels that show what a kernel is given.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <dlfcn.h>

#include <cstdint>

namespace {

namespace ffi = tvm::ffi;

ffi::Tensor allocate_like(ffi::TensorView like) {
  return ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, like.shape(), like.dtype(), like.device());
}

int64_t stream_of(ffi::TensorView tensor) {
  const DLDevice device = tensor.device();
  return reinterpret_cast<intptr_t>(TVMFFIEnvGetStream(device.device_type, device.device_id));
}

// From the runtime that torch has loaded, so that no CUDA toolkit is needed.
template <class... Arguments>
void call_cuda(const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(RTLD_DEFAULT, name));
  if (function == nullptr || function(arguments...) != 0) TVM_FFI_THROW(RuntimeError) << name;
}

// Contiguous tensors of one size. The stream is an argument for the sake of negative controls.
void copy_on(ffi::TensorView out, ffi::TensorView in, int64_t stream) {
  constexpr int kInferDirection = 4;
  call_cuda("cudaMemcpyAsync", out.data_ptr(), in.data_ptr(), ffi::GetDataSize(in), kInferDirection,
            stream);
}

ffi::Tensor device_copy(ffi::TensorView in) {
  ffi::Tensor out = allocate_like(in);
  copy_on(out, in, stream_of(in));
  return out;
}

}  // namespace

// NOLINTBEGIN(*-unused-parameter)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(allocate_like, allocate_like);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(stream_of, stream_of);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(copy_on, copy_on);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(device_copy, device_copy);
// NOLINTEND(*-unused-parameter)
