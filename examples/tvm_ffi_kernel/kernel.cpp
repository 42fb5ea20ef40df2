// A tvm-ffi kernel that allocates its output through the caller's exchange table.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

namespace {

namespace ffi = tvm::ffi;

const float* floats(const ffi::TensorView& tensor, int64_t count) {
  constexpr DLDataType kFloat32{kDLFloat, 32, 1};
  if (tensor.dtype() != kFloat32 || tensor.device().device_type != kDLCPU ||
      !tensor.IsContiguous() || tensor.numel() != count) {
    TVM_FFI_THROW(ValueError) << "expected a contiguous float32 CPU tensor of " << count;
  }
  return static_cast<const float*>(tensor.data_ptr());
}

// a * b + c
ffi::Tensor multiply_add(ffi::TensorView a, ffi::TensorView b, ffi::TensorView c) {
  const int64_t count = a.numel();
  const float* inputs[] = {floats(a, count), floats(b, count), floats(c, count)};
  ffi::Tensor out =
      ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, a.shape(), a.dtype(), a.device());
  auto* values = static_cast<float*>(out.data_ptr());
  for (int64_t at = 0; at < count; ++at) values[at] = inputs[0][at] * inputs[1][at] + inputs[2][at];
  return out;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(multiply_add, multiply_add);  // NOLINT(*-unused-parameter)
