// A plain tvm-ffi kernel, and the declaration that makes it an operator.
#include <dlx/tvm_ffi.h>

#include <cmath>
#include <cstdint>

using tvm::ffi::TensorView;

static float* floats(const TensorView& tensor) {
  if (tensor.dtype() != dlx::dtype_of<float> || tensor.device().device_type != kDLCPU ||
      !tensor.IsContiguous()) {
    TVM_FFI_THROW(ValueError) << "expected a contiguous float32 CPU tensor; convert it";
  }
  return static_cast<float*>(tensor.data_ptr());
}

static void rmsnorm(TensorView out, TensorView x, TensorView weight, double eps) {
  const int64_t width = x.size(-1);
  const float* in = floats(x);
  const float* weights = floats(weight);
  float* result = floats(out);
  for (int64_t row = 0; row < x.numel(); row += width) {
    double squares = 0;
    for (int64_t at = 0; at < width; ++at) squares += in[row + at] * in[row + at];
    const auto scale =
        static_cast<float>(1 / std::sqrt(squares / static_cast<double>(width) + eps));
    for (int64_t at = 0; at < width; ++at) result[row + at] = in[row + at] * scale * weights[at];
  }
}

// NOLINTNEXTLINE(*-unused-parameter)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(rmsnorm, rmsnorm);
DLX_DECLARE_OPERATOR(rmsnorm, "(Tensor(a!) out, Tensor x, Tensor weight, float eps=1e-6) -> ()")
    .output("out", "x")
    .shape("x", "*rows d")
    .shape("weight", "d");
