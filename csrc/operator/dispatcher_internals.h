// Every private part of torch's C++ that the operators rely on, beyond those of the table, each
// with what checks it. _operator/torch_internals.py has the private parts of torch's Python.
#pragma once

#include "../table/torch/internals.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <torch/csrc/autograd/forward_grad.h>

#include <optional>

// Torch's conversions, and as much of pybind11 as their signatures need. Torch's header for them
// would triple the build time. The linker checks the functions. The library's self-test checks that
// each class is one pointer, and that an `object` owns a reference.
namespace pybind11 {
class handle {
 public:
  PyObject* pointer;
};
class object : public dlx::python::Ref {};
}  // namespace pybind11

namespace torch::jit {
TORCH_PYTHON_API c10::IValue toIValue(pybind11::handle object, const c10::TypePtr& type,
                                      std::optional<int32_t> length);
TORCH_PYTHON_API pybind11::object toPyObject(c10::IValue value);

#if defined(_WIN32) && !TORCH_AT_LEAST(2, 9)
// Not exported there, so toIValue() refuses such numbers, and their calls are left to torch.
struct ToIValueAllowNumbersAsTensors {
  explicit ToIValueAllowNumbersAsTensors(bool /*allow*/) {}
};
#else
// Sets a flag of the thread for its lifetime. Checked by the self-test of the boxed route.
class TORCH_PYTHON_API ToIValueAllowNumbersAsTensors {
 public:
  explicit ToIValueAllowNumbersAsTensors(bool allow);
  ~ToIValueAllowNumbersAsTensors();

 private:
  [[maybe_unused]] bool state_[16];  // torch's has one, and this leaves it room to grow
};
#endif
}  // namespace torch::jit

namespace torch_dlpack_ext::op {

// NULL for a tensor that autograd has never touched.
DLX_INLINE const c10::AutogradMetaInterface* autograd_state_of(const c10::TensorImpl& impl);

// The operator's table of kernels. The public lookup throws for a missing kernel, whose entry must
// be watched too.
inline const c10::KernelFunction* kernels_of(const c10::OperatorHandle& handle);

// An explicit instantiation may name private members. The compiler checks each use of them.
template <auto kAutograd, auto kDefinition, auto kTable>
struct PrivateMembers {
  friend const c10::AutogradMetaInterface* autograd_state_of(const c10::TensorImpl& impl) {
    return (impl.*kAutograd).get();
  }
  friend const c10::KernelFunction* kernels_of(const c10::OperatorHandle& handle) {
    return ((handle.*kDefinition)->op.*kTable).data();
  }
};
template struct PrivateMembers<&c10::TensorImpl::autograd_meta_, &c10::OperatorHandle::operatorDef_,
                               &c10::impl::OperatorEntry::dispatchTable_>;

// Whether a tensor could have a tangent. Unlike Python's variable for it, this also sees a level
// that a compiled graph has entered. Checked by the compiler.
inline bool is_in_dual_level() {
  return torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr;
}

// The layout of torch's PythonKernelHolder, which no header declares. recognise_python_kernels()
// checks it before any use.
struct PythonKernel {
  char base[sizeof(c10::OperatorKernel)];
  PyObject* function;
  void* interpreter;
  c10::DispatchKey key;
  bool takes_keys;
};

// How a c10::KernelFunction begins. The same function checks it.
struct TableEntry {
  PythonKernel* functor;  // points at that type only where `call` is a Python kernel's
  void* call;
};

}  // namespace torch_dlpack_ext::op
