// tvm-ffi kernels for a Llama's norm and activation, on contiguous float32 CPU tensors.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/function.h>

#include <cmath>
#include <cstdint>

namespace {

using tvm::ffi::TensorView;

float* floats(const TensorView& tensor, int64_t count) {
  constexpr DLDataType kFloat32{kDLFloat, 32, 1};
  if (tensor.dtype() != kFloat32 || tensor.device().device_type != kDLCPU ||
      !tensor.IsContiguous() || tensor.numel() != count) {
    TVM_FFI_THROW(ValueError) << "expected a contiguous float32 CPU tensor of " << count;
  }
  return static_cast<float*>(tensor.data_ptr());
}

void rmsnorm(TensorView out, TensorView x, TensorView weight, double eps) {
  const int64_t width = x.size(-1);
  const float* in = floats(x, x.numel());
  const float* weights = floats(weight, width);
  float* result = floats(out, x.numel());
  for (int64_t row = 0; row < x.numel(); row += width) {
    double squares = 0;
    for (int64_t at = 0; at < width; ++at) squares += in[row + at] * in[row + at];
    const auto scale =
        static_cast<float>(1 / std::sqrt(squares / static_cast<double>(width) + eps));
    for (int64_t at = 0; at < width; ++at) result[row + at] = in[row + at] * scale * weights[at];
  }
}

void silu(TensorView out, TensorView x) {
  const float* in = floats(x, x.numel());
  float* result = floats(out, x.numel());
  for (int64_t at = 0; at < x.numel(); ++at) result[at] = in[at] / (1 + std::exp(-in[at]));
}

void silu_backward(TensorView out, TensorView gradient, TensorView x) {
  const float* in = floats(x, x.numel());
  const float* outer = floats(gradient, x.numel());
  float* result = floats(out, x.numel());
  for (int64_t at = 0; at < x.numel(); ++at) {
    const float sigmoid = 1 / (1 + std::exp(-in[at]));
    result[at] = outer[at] * sigmoid * (1 + in[at] * (1 - sigmoid));
  }
}

}  // namespace

// NOLINTBEGIN(*-unused-parameter)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(rmsnorm, rmsnorm);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(silu, silu);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(silu_backward, silu_backward);
// NOLINTEND(*-unused-parameter)
