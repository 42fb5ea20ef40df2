// A module with each kind of declaration. declared_typed.cpp is its second source file.
#include <dlx/tvm_ffi.h>

#include <algorithm>
#include <cstdint>

namespace {

using tvm::ffi::Tensor;
using tvm::ffi::TensorView;

float* floats(const TensorView& tensor) { return static_cast<float*>(tensor.data_ptr()); }

void scale(TensorView out, TensorView x, double factor) {
  for (int64_t at = 0; at < x.numel(); ++at) {
    floats(out)[at] = static_cast<float>(floats(x)[at] * factor);
  }
}

// The first k elements of each row, and their columns.
void first(TensorView x, TensorView columns, int64_t k, TensorView values) {
  for (int64_t at = 0; at < values.numel(); ++at) {
    floats(values)[at] = floats(x)[at / k * x.size(-1) + at % k];
    static_cast<int64_t*>(columns.data_ptr())[at] = at % k;
  }
}

void add_(TensorView y, TensorView x, TensorView workspace) {
  std::copy_n(floats(x), x.numel(), floats(workspace));
  for (int64_t at = 0; at < y.numel(); ++at) floats(y)[at] += floats(workspace)[at];
}

// Its result comes from the caller's allocator.
Tensor ones(TensorView x) {
  Tensor made = Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, x.shape(), x.dtype(), x.device());
  if (x.device().device_type == kDLCPU) std::fill_n(floats(made), made.numel(), 1.0F);
  return made;
}

Tensor same(Tensor x, const tvm::ffi::String& /*note*/, int64_t /*k*/) { return x; }

int64_t stream(TensorView x) {
  return reinterpret_cast<int64_t>(
      TVMFFIEnvGetStream(x.device().device_type, x.device().device_id));
}

}  // namespace

// NOLINTBEGIN(*-unused-parameter)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(scale, scale);
DLX_DECLARE_OPERATOR(scale, "(Tensor(a!) out, Tensor x, float factor=2.0) -> ()")
    .output("out", "x");

TVM_FFI_DLL_EXPORT_TYPED_FUNC(first, first);
DLX_DECLARE_OPERATOR(first, "(Tensor x, Tensor(a!) columns, int k, Tensor(b!) values) -> ()")
    .output("values", "x")
    .output("columns", dlx::dtype_of<int64_t>)
    .shape("x", "*rows k+rest")
    .shape("values", "*rows k")
    .shape("columns", "*rows k");

TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_, add_);
DLX_DECLARE_OPERATOR(add_, "(Tensor(a!) y, Tensor x, Tensor(b!) workspace) -> ()")
    .shape("y", "n")
    .shape("x", "n")
    .non_differentiable("workspace");

TVM_FFI_DLL_EXPORT_TYPED_FUNC(ones, ones);
DLX_DECLARE_OPERATOR(ones, "(Tensor x) -> Tensor");

TVM_FFI_DLL_EXPORT_TYPED_FUNC(same, same);
DLX_DECLARE_OPERATOR(same, "(Tensor x, str note=\"an int k\\\"\", int k=1) -> Tensor")
    .shape("x", "k");

TVM_FFI_DLL_EXPORT_TYPED_FUNC(stream, stream);
DLX_DECLARE_OPERATOR(stream, "(Tensor x) -> int");
// NOLINTEND(*-unused-parameter)
