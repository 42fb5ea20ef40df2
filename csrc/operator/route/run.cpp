#include "run.h"

#include <ATen/SequenceNumber.h>
#include <c10/util/SmallVector.h>

#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "gradient.h"
#include "scopes.h"

namespace torch_dlpack_ext::op {
namespace {

// A mode is off the stack while it handles a call, so a kernel does not see the default device.
class WithoutFunctionModes {
 public:
  WithoutFunctionModes() {
    while (Modes::stack_len() > 0) popped_.push_back(Modes::pop_stack());
  }
  WithoutFunctionModes(const WithoutFunctionModes&) = delete;
  WithoutFunctionModes& operator=(const WithoutFunctionModes&) = delete;
  ~WithoutFunctionModes() {
    while (!popped_.empty()) Modes::push_onto_stack(popped_.pop_back_val());
  }

 private:
  using Modes = at::impl::PythonTorchFunctionTLS;
  c10::SmallVector<std::shared_ptr<c10::SafePyObject>, 2> popped_;
};

DLX_NOINLINE void fill_defaults(Call& call) {
  const auto& parameters = call.route.signature.parameters;
  for (size_t at = 0; at < parameters.size(); ++at) {
    PyObject* filler = parameters[at].filler;
    if ((call.defaulted >> at & 1) != 0 && filler != nullptr) call.values[at] = filler;
  }
}

// Does what the operator's entries for autograd and ADInplaceOrView do where no gradient is needed.
DLX_INLINE py::Ref run_kernel(Call& call) {
  const Signature& signature = call.route.signature;
  const Rules& rules = call.lane->rules;
  c10::DispatchKeySet hidden;
  if (rules.runs_below_autograd && call.passes_autograd()) hidden = c10::autograd_dispatch_keyset;
  // Guard "version bump"
  if (rules.bumps_versions && call.passes_version_bump()) {
    for (const size_t at : signature.mutated) {
      for_each_tensor(call.values[at], [&](const at::Tensor& tensor) {
        c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
        if (impl.version_counter().enabled() || rules.bumps_inference_tensors) impl.bump_version();
      });
    }
    if (rules.hides_inner_writes) hidden = c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  }
  const Excluded unrecorded(call.thread, hidden);
  std::optional<c10::NoGradGuard> no_grad;
  if (DLX_UNLIKELY(rules.runs_without_grad_mode) && call.passes_autograd()) no_grad.emplace();
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): decide() has seen the kernel
  return call.lane->kernel->call(signature, call.values, call.defaulted);
}

// Records the event that the dispatcher would, and steps out of the modes that it would.
DLX_NOINLINE py::Ref run_in_surroundings(Call& call, RouteKind kind) {
  std::optional<WithoutFunctionModes> outside;
  if (call.has_device_modes) outside.emplace();
  std::vector<c10::IValue> inputs;
  std::optional<at::RecordFunction> event;
  if (call.observers) {
    const auto& parameters = call.route.signature.parameters;
    event.emplace(std::move(*call.observers));
    for (size_t at = 0; event->needsInputs() && at < parameters.size(); ++at) {
      inputs.push_back(box(call.values[at], parameters[at].type.whole));
    }
    // The number links the event to the node that a backward pass will run.
    const bool may_make_node = call.passes_autograd() && c10::GradMode::is_enabled();
    event->before(std::cref(call.route.schema),
                  c10::ArrayRef<const c10::IValue>(inputs.data(), inputs.size()),
                  may_make_node ? static_cast<int64_t>(at::sequence_number::peek()) : -1);
  }
  if (call.defaulted != 0) fill_defaults(call);
  return kind == RouteKind::kGradient ? run_with_gradient(call) : run_kernel_of(call);
}

}  // namespace

DLX_INLINE py::Ref run(Call& call, RouteKind kind) {
  if (DLX_UNLIKELY(call.has_device_modes || call.observers)) return run_in_surroundings(call, kind);
  if (call.defaulted != 0) fill_defaults(call);
  return DLX_UNLIKELY(kind == RouteKind::kGradient) ? run_with_gradient(call) : run_kernel(call);
}

py::Ref run_kernel_of(Call& call) { return run_kernel(call); }

}  // namespace torch_dlpack_ext::op
