// tvm-ffi kernels that show what a kernel is given.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <dlfcn.h>

#include <cstdint>
#include <utility>
#include <vector>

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

// Owning parameters, which outlive the call.
ffi::Array<ffi::Tensor> kept;
void keep(const ffi::Tensor& tensor, const ffi::Array<ffi::Tensor>& others) {
  kept = others;
  kept.push_back(tensor);
}
ffi::Array<ffi::Tensor> take_kept() { return std::exchange(kept, {}); }

// Keeps the outputs that it allocates, and uses one again once nobody else has it.
ffi::Tensor pooled(ffi::TensorView like) {
  static auto& pool = *new std::vector<ffi::Tensor>;
  for (const ffi::Tensor& each : pool) {
    if (each.unique()) return each;
  }
  return pool.emplace_back(allocate_like(like));
}

bool holds_gil(ffi::TensorView /*tensor*/) {
  return reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "PyGILState_Check"))() != 0;
}

int64_t allocator() {
  return reinterpret_cast<intptr_t>(TVMFFIEnvGetDLPackManagedTensorAllocator());
}

void fail(ffi::TensorView /*tensor*/, const ffi::String& kind) {
  throw ffi::Error(kind, "from the kernel", "");
}

}  // namespace

// Gives all its arguments to the Python function "test.callback", and returns that one's result.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_call_back(void* /*self*/, const TVMFFIAny* args,
                                                      int32_t count, TVMFFIAny* result) {
  TVM_FFI_SAFE_CALL_BEGIN();
  ffi::Function::GetGlobalRequired("test.callback")
      .CallPacked(reinterpret_cast<const ffi::AnyView*>(args), count,
                  reinterpret_cast<ffi::Any*>(result));
  TVM_FFI_SAFE_CALL_END();
}

// NOLINTBEGIN(*-unused-parameter)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(allocate_like, allocate_like);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(stream_of, stream_of);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(copy_on, copy_on);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(device_copy, device_copy);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(keep, keep);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(take_kept, take_kept);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(pooled, pooled);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(holds_gil, holds_gil);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(allocator, allocator);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(fail, fail);
// NOLINTEND(*-unused-parameter)
