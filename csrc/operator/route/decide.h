// Which route a call takes. It skips the dispatcher only where nobody could tell.
//
// Deciding changes nothing, so explain() and the profile ask the same function as a call does.
// explain.py has the words for each reason. tools/mutants.py removes each condition that is marked
// "Guard" in turn, and expects a test to fail.
#pragma once

#include "../dispatcher_internals.h"

#include <c10/core/GradMode.h>
#include <c10/core/SafePyObject.h>

#include <cstdint>
#include <utility>

#include "../../table/torch/describe.h"
#include "../torch_names.h"
#include "call_state.h"

namespace torch_dlpack_ext::op {

enum class RouteKind : uint8_t { kDirect, kGradient, kBoxed, kRegistered };

struct Decision {
  // The route no longer shows the dispatcher's state. After Route::renew, ask again.
  static constexpr char kStale[] = "stale";
  // The arguments are not those of this overload, so a packet tries its next one.
  static constexpr char kUnbound[] = "unbound";
  // The tensors' backend has no Python kernel, so BoxedCall decides.
  static constexpr char kNoPythonKernel[] = "no Python kernel";

  RouteKind kind;
  const char* reason = nullptr;
  int argument = -1;  // the parameter that the reason is about
};

// Fills in the call as it goes. Needs the GIL.
class Decider {
 public:
  DLX_INLINE explicit Decider(Call& call) : call_(call), local_(call.thread.get()) {}

  DLX_INLINE Decision decide(const Given& given) {
    // Guard "deleted"
    if (DLX_UNLIKELY(!call_.route.is_alive->load(std::memory_order_relaxed)))
      return decline(Decision::kStale);
    const Signature& signature = call_.route.signature;
    PyObject* const* bound = signature.bind(given, call_.values);
    if (DLX_UNLIKELY(bound == nullptr)) return decline(Decision::kUnbound);
    if (const char* reason = thread_obstacle()) return decline(reason);
    for (const Parameter& parameter : signature.parameters) {
      if (DLX_UNLIKELY(!admit_argument(parameter, bound[at_]))) return decline(reason_, at_);
      ++at_;
    }
    // Guard "no tensors": the dispatcher picks a kernel by other means.
    if (DLX_UNLIKELY(keys_ == 0)) return decline("no tensors");
    call_.lane = call_.gpu < 0 ? &call_.route.cpu : &call_.route.cuda;
    call_.active = {c10::DispatchKeySet::RAW, (keys_ | compat::bits_of(local_.included_)) &
                                                  ~compat::bits_of(local_.excluded_)};
    if (const char* reason = lane_obstacle()) return decline(reason);
    const Decision decision =
        has_autograd_state_ ? decide_gradient() : Decision{RouteKind::kDirect};
    if (decision.kind == RouteKind::kRegistered) return decision;
    if (signature.has_defaults) call_.defaulted = signature.find_defaulted(call_.values);
    if (auto observers = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
        DLX_UNLIKELY(observers.has_value())) {
      // Guard "observer of results"
      if (observers->needs_outputs_) return decline("observer of results");
      // Guard "profiler"
      if (!observers->empty()) call_.observers = std::move(observers);
    }
    return decision;
  }

 private:
  static constexpr c10::DispatchKeySet kCpu{c10::DispatchKey::CPU};
  static constexpr c10::DispatchKeySet kCuda{c10::DispatchKey::CUDA};

  DLX_INLINE static Decision decline(const char* reason, int argument = -1) {
    return {RouteKind::kRegistered, reason, argument};
  }

  // The bits of `keys` that `known` lacks. DispatchKeySet's own subtraction keeps the backends.
  DLX_INLINE static uint64_t beyond(c10::DispatchKeySet keys, c10::DispatchKeySet known) {
    return compat::bits_of(keys) & ~compat::bits_of(known);
  }

  DLX_INLINE const char* thread_obstacle() {
    // Guard "included keys": dispatch modes, transforms, tracing, and whatever torch adds next.
    if (DLX_UNLIKELY(beyond(local_.included_, c10::default_included_set) != 0))
      return "included keys";
    // Guard "excluded backend"
    if (DLX_UNLIKELY(local_.excluded_.has(c10::DispatchKey::Dense))) return "excluded backend";
    if (DLX_UNLIKELY(at::impl::torch_function_mode_enabled())) {
      // Guard "function mode"
      if (!has_only_device_modes()) return "function mode";
      // Guard "device mode"
      if (!compat::skips_torch_function(0)) call_.has_device_modes = true;
    }
    // Guard "redispatch": the dispatcher must use up the request to skip one override.
    if (DLX_UNLIKELY(compat::skips_torch_function(0))) return "redispatch";
    // Guard "Dynamo"
    if (DLX_UNLIKELY(is_frame_evaluation_hooked())) return "Dynamo";
    // Guard "depth"
    if (DLX_UNLIKELY(call_.nested.is_deep())) return "depth";
    return nullptr;
  }

  DLX_NOINLINE static bool has_only_device_modes() {
    using Modes = at::impl::PythonTorchFunctionTLS;
    for (int64_t at = 0; at < Modes::stack_len(); ++at) {
      const c10::SafePyObject& mode = *Modes::get_stack_at(at);
      if (!has_type(mode.ptr(&mode.pyinterpreter()), TorchNames::device_mode_type)) return false;
    }
    return true;
  }

  DLX_INLINE bool admit_argument(const Parameter& parameter, PyObject* value) {
    if (parameter.is_single_tensor && value != Py_None) {
      call_.values[at_] = value;
      return admit_tensor(value);
    }
    dlx::python::Ref normal =
        normalize(parameter.type, value, [this](PyObject* item) { return admit_tensor(item); });
    if (!normal) return false;
    call_.values[at_] = call_.converted.keep(std::move(normal));
    return true;
  }

  DLX_INLINE bool refuse(const char* reason) {
    reason_ = reason;
    return false;
  }

  DLX_INLINE bool admit_tensor(PyObject* object) {
    if (!has_type(object, THPVariableClass) && !has_type(object, TorchNames::parameter_type)) {
      if (!is_tensor(object)) return false;
      // Guard "subclass"
      if (overrides_functions(object)) return refuse("subclass");
    }
    const c10::TensorImpl& impl = *unwrap(object).unsafeGetTensorImpl();
    const uint64_t telling = beyond(impl.key_set(), Describer::kHarmlessKeys);
    // Guard "tensor keys": lazy bits, other layouts and devices, wrappers.
    if (DLX_UNLIKELY(telling != compat::bits_of(kCpu) && telling != compat::bits_of(kCuda)))
      return refuse("tensor keys");
    const int gpu = telling == compat::bits_of(kCuda) ? static_cast<int>(impl.get_device()) : -1;
    // Guard "one device"
    if (DLX_UNLIKELY(keys_ != 0 && gpu != call_.gpu)) return refuse("one device");
    keys_ |= compat::bits_of(impl.key_set());
    call_.gpu = gpu;
    if (const c10::AutogradMetaInterface* autograd = autograd_state_of(impl)) {
      has_autograd_state_ = true;
      if (autograd->requires_grad() && needs_gradient_ < 0) needs_gradient_ = at_;
    }
    return true;
  }

  DLX_INLINE const char* lane_obstacle() const {
    const Lane& lane = *call_.lane;
    // Guard "other kernels"
    if (DLX_UNLIKELY(!lane.is_current())) return Decision::kStale;
    if (DLX_UNLIKELY(!lane.kernel)) {
      if (lane.is_boxed) return Decision::kNoPythonKernel;
      return call_.gpu < 0 ? "cpu" : "cuda";
    }
    // Guard "autocast"
    if (lane.watched.casts_under(call_.active)) return "autocast";
    // Guard "own autograd"
    if (DLX_UNLIKELY(!lane.rules.knows_autograd) && call_.passes_autograd()) return "own autograd";
    // Guard "own versions"
    if (DLX_UNLIKELY(!lane.rules.knows_versions) && call_.passes_version_bump())
      return "own versions";
    return nullptr;
  }

  DLX_INLINE Decision decide_gradient() const {
    if (!call_.passes_autograd() || call_.lane->rules.passes_gradients_through) {
      return {RouteKind::kDirect};
    }
    // Guard "tangent"
    if (const int dual = DLX_UNLIKELY(is_in_dual_level()) ? find_tangent() : -1; dual >= 0)
      return decline("tangent", dual);
    // Guard "gradient"
    if (needs_gradient_ >= 0 && c10::GradMode::is_enabled()) {
      return {call_.lane->recorder ? RouteKind::kGradient : RouteKind::kRegistered, "gradient",
              needs_gradient_};
    }
    return {RouteKind::kDirect};
  }

  DLX_NOINLINE int find_tangent() const {
    bool found = false;
    for (int at = 0; at < at_; ++at) {
      for_each_tensor(call_.values[at],
                      [&](const at::Tensor& tensor) { found |= tensor._fw_grad(0).defined(); });
      if (found) return at;
    }
    return -1;
  }

  Call& call_;
  c10::impl::LocalDispatchKeySet local_;
  int at_ = 0;
  const char* reason_ = "value";
  uint64_t keys_ = 0;
  bool has_autograd_state_ = false;
  int needs_gradient_ = -1;
};

}  // namespace torch_dlpack_ext::op
