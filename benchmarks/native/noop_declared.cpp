// Kernels with three tensors that do nothing: a typed one, and a plain one that checks nothing.
#include <dlx/tvm_ffi.h>

namespace {

using Input = dlx::In<float, 'a', 'b', 'c'>;
using tvm::ffi::TensorView;

void typed(dlx::InOut<float, 'a', 'b', 'c'>, Input, Input) {}
void plain(TensorView, TensorView, TensorView) {}

}  // namespace

DLX_EXPORT_KERNEL(typed, typed, "out", "x", "y");

TVM_FFI_DLL_EXPORT_TYPED_FUNC(plain, plain);  // NOLINT(*-unused-parameter)
DLX_DECLARE_OPERATOR(plain, "(Tensor(a!) out, Tensor x, Tensor y) -> ()");
