// Whether anybody could tell that a call skipped the dispatcher.
//
// tools/mutants.py removes each condition that is marked "Guard" in turn, and expects a test to
// fail.
#pragma once

#include "../torch/compat.h"

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <atomic>
#include <cstdint>

#include "../torch/describe.h"
#include "attributes.h"
#include "dispatch_table.h"

namespace torch_dlpack_ext::op {

// Whether Dynamo would compile the frame of a Python kernel. It may keep its hook in the
// interpreter while it is switched off, as it is inside a compiled graph.
DLX_NOINLINE inline bool has_dynamo_callback() {
  using dlx::python::checked;
  if (!compat::kCanAskForFrameCallback) return true;
  static std::atomic<PyObject*> getter{nullptr};
  if (getter.load() == nullptr) {
    const auto frames = attribute(
        attribute(checked(PyImport_ImportModule("torch._C")).get(), "_dynamo").get(), "eval_frame");
    auto found = dlx::python::optional_attribute(frames.get(), "get_eval_frame_callback");
    getter = found ? found.release() : Py_None;
  }
  return getter.load() == Py_None || checked(PyObject_CallNoArgs(getter.load())).get() != Py_None;
}

DLX_INLINE bool is_frame_evaluation_hooked() {
  static PyInterpreterState* const interpreter = PyInterpreterState_Main();
  return DLX_UNLIKELY(_PyInterpreterState_GetEvalFrameFunc(interpreter) !=
                      _PyEval_EvalFrameDefault) &&
         has_dynamo_callback();
}

// Gathers what one call's tensors have in common. Needs the GIL.
class Guard {
 public:
  static void initialize() {
    using dlx::python::checked;
    if (parameter_type_ != nullptr) return;
    const auto forward = checked(PyImport_ImportModule("torch.autograd.forward_ad"));
    forward_ad_ = Py_NewRef(PyModule_GetDict(forward.get()));
    level_name_ = dlx::python::intern("_current_level");
    parameter_type_ =
        attribute(checked(PyImport_ImportModule("torch.nn")).get(), "Parameter").release();
  }

  DLX_INLINE explicit Guard(const compat::LocalKeys& thread) : local_(thread.get()) {}

  DLX_INLINE bool admit_thread() const {
    // Guard "included keys": dispatch modes, transforms, tracing, and whatever torch adds next.
    if (DLX_UNLIKELY(beyond(local_.included_, c10::default_included_set) != 0)) return false;
    // Guard "excluded keys": such as the backend's own.
    if (DLX_UNLIKELY(beyond(local_.excluded_, kTransparent) != 0)) return false;
    // Guard "function mode"
    if (DLX_UNLIKELY(at::impl::torch_function_mode_enabled())) return false;
    // Guard "profiler"
    if (DLX_UNLIKELY(at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION))) return false;
    // Guard "Dynamo"
    if (DLX_UNLIKELY(is_frame_evaluation_hooked())) return false;
    return true;
  }

  DLX_INLINE bool admit_tensor(PyObject* object) {
    if (reinterpret_cast<PyObject*>(Py_TYPE(object)) != THPVariableClass) {
      // Guard "subclass"
      if (reinterpret_cast<PyObject*>(Py_TYPE(object)) != parameter_type_) return false;
      if (!is_tensor(object)) return false;
    }
    const c10::TensorImpl& impl = *unwrap(object).unsafeGetTensorImpl();
    const uint64_t telling = beyond(impl.key_set(), kTransparent);
    // Guard "tensor keys": lazy bits, other layouts and devices, wrappers.
    if (DLX_UNLIKELY(telling != compat::bits_of(kCpu) && telling != compat::bits_of(kCuda)))
      return false;
    const int gpu = telling == compat::bits_of(kCuda) ? static_cast<int>(impl.get_device()) : -1;
    // Guard "one device"
    if (DLX_UNLIKELY(keys_ != 0 && gpu != gpu_)) return false;
    keys_ |= compat::bits_of(impl.key_set());
    gpu_ = gpu;
    if (const c10::AutogradMetaInterface* autograd = autograd_state_of(impl)) {
      has_autograd_state_ = true;
      requires_grad_ |= autograd->requires_grad();
    }
    return true;
  }

  // After all tensors.
  DLX_INLINE bool admit_call(const WatchedKernels& kernels) const {
    // Guard "other kernels"
    if (DLX_UNLIKELY(!kernels.are_unchanged())) return false;
    // Guard "autocast"
    if (kernels.casts_under(active())) return false;
    if (!has_autograd_state_) return true;
    // Guard "gradient"
    if (requires_grad_ && c10::GradMode::is_enabled() && passes_autograd()) return false;
    // Guard "tangent"
    if (is_in_dual_level()) return false;
    return true;
  }

  bool has_tensors() const noexcept { return keys_ != 0; }
  bool is_on_cpu() const noexcept { return gpu_ < 0; }
  // The index of the tensors' CUDA device; -1 on the CPU.
  int gpu() const noexcept { return gpu_; }

  DLX_INLINE bool passes_autograd() const {
    return (compat::bits_of(active()) & compat::bits_of(c10::autograd_dispatch_keyset)) != 0;
  }
  DLX_INLINE bool passes_version_bump() const {
    return active().has(c10::DispatchKey::ADInplaceOrView);
  }

 private:
  static constexpr c10::DispatchKeySet kCpu{c10::DispatchKey::CPU};
  static constexpr c10::DispatchKeySet kCuda{c10::DispatchKey::CUDA};
  // The keys whose kernels this route stands in for: autograd, version counting and autocast.
  static constexpr c10::DispatchKeySet kTransparent = Describer::kHarmlessKeys;

  // A set's own subtraction would keep the backends.
  DLX_INLINE static uint64_t beyond(c10::DispatchKeySet keys, c10::DispatchKeySet known) {
    return compat::bits_of(keys) & ~compat::bits_of(known);
  }

  DLX_INLINE c10::DispatchKeySet active() const {
    return {c10::DispatchKeySet::RAW,
            (keys_ | compat::bits_of(local_.included_)) & ~compat::bits_of(local_.excluded_)};
  }

  // Asking each tensor for its tangent would take a lock.
  static bool is_in_dual_level() {
    PyObject* level = PyDict_GetItem(forward_ad_, level_name_);
    return level == nullptr || PyLong_AsLong(level) != -1;
  }

  static inline PyObject* parameter_type_ = nullptr;
  static inline PyObject* forward_ad_ = nullptr;
  static inline PyObject* level_name_ = nullptr;

  c10::impl::LocalDispatchKeySet local_;
  uint64_t keys_ = 0;
  int gpu_ = -1;
  bool has_autograd_state_ = false;
  bool requires_grad_ = false;
};

}  // namespace torch_dlpack_ext::op
