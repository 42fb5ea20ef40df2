// Tensor.__dlpack_device__: the original's answers, remembered per device.
#include "conversions.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <dlx/python/guard.h>

#include "../torch/describe.h"
#include "native_method.h"

namespace torch_dlpack_ext::binding {
namespace {

// Asking a tensor costs a dispatch, which a build without accelerators can save.
bool is_pinned(const at::Tensor& tensor) {
  for (const c10::DeviceType type :
       {c10::kCUDA, c10::kXPU, c10::kMPS, c10::kPrivateUse1, c10::kMTIA, c10::kHPU}) {
    if (c10::impl::hasDeviceGuardImpl(type)) return tensor.is_pinned();
  }
  return false;
}

dlx::python::Ref dlpack_device(const MethodCall& call) {
  if (call.count() != 1 || call.keywords != nullptr || !call.is_direct()) return call.original();
  const at::Tensor& tensor = unwrap(call.args[0]);
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  long index = 0;
  if (Describer::has_plain_keys(impl, c10::DispatchKey::CUDA)) {
    index = 1 + tensor.get_device();
  } else if (!Describer::has_plain_keys(impl, c10::DispatchKey::CPU) || is_pinned(tensor)) {
    return call.original();
  }
  const auto key = dlx::python::checked(PyLong_FromLong(index));
  // Borrowed, but entries are never replaced.
  PyObject* known = PyDict_GetItemWithError(call.method.state, key.get());
  if (known == nullptr)
    known = PyDict_SetDefault(call.method.state, key.get(), call.original().get());
  return MethodCall::answer(dlx::python::checked(Py_XNewRef(known)));
}

}  // namespace

PyObject* dlpack_device_method(PyObject* /*self*/, PyObject* original) {
  return dlx::python::guard([&] {
    return NativeMethod::create(NativeMethod::Kind::kMethod, guarded<dlpack_device>, original,
                                dlx::python::checked(PyDict_New()));
  });
}

}  // namespace torch_dlpack_ext::binding
