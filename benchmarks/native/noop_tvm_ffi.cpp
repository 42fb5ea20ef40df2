// tvm-ffi kernels that take their arguments and do nothing.
#include <tvm/ffi/container/tensor.h>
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

}  // namespace

// NOLINTBEGIN(*-unused-parameter)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(three, three);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(fourteen, fourteen);
// NOLINTEND(*-unused-parameter)
