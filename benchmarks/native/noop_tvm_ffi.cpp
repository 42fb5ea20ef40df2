// tvm-ffi kernels that take their arguments and do nothing, or return a result at once.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>
#include <tvm/ffi/string.h>

#include <cstdint>

namespace {

using Tensor = tvm::ffi::TensorView;
using MaybeTensor = tvm::ffi::Optional<Tensor>;

void three(Tensor, Tensor, Tensor) {}

// The arguments of a paged attention.
void fourteen(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, MaybeTensor, MaybeTensor, int64_t,
              int64_t, double, double, bool, const tvm::ffi::String&) {}

int64_t an_int(Tensor) { return 1000; }
double a_float(Tensor) { return 0.5; }
bool a_bool(Tensor) { return true; }
tvm::ffi::String a_text(Tensor) { return "a text on the heap"; }
DLDataType a_dtype(Tensor x) { return x.dtype(); }
DLDevice a_device(Tensor x) { return x.device(); }
tvm::ffi::Tensor a_tensor(Tensor x) {
  return tvm::ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, x.shape(), x.dtype(), x.device());
}
tvm::ffi::Array<int64_t> two_ints(Tensor) { return {1, 2}; }
tvm::ffi::Array<tvm::ffi::Tensor> two_tensors(Tensor x) { return {a_tensor(x), a_tensor(x)}; }
tvm::ffi::Array<int64_t> many_ints(Tensor) {
  return tvm::ffi::Array<int64_t>(size_t{1000}, int64_t{7});
}

}  // namespace

// NOLINTBEGIN(*-unused-parameter)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(three, three);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(fourteen, fourteen);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(an_int, an_int);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(a_float, a_float);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(a_bool, a_bool);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(a_text, a_text);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(a_dtype, a_dtype);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(a_device, a_device);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(a_tensor, a_tensor);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(two_ints, two_ints);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(two_tensors, two_tensors);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(many_ints, many_ints);
// NOLINTEND(*-unused-parameter)
