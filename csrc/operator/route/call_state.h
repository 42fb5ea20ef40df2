// One call of an operator: what decide() has found out, for run() to use.
#pragma once

#include "../dispatcher_internals.h"

#include <ATen/record_function.h>

#include <cstdint>
#include <optional>

#include "../temporaries.h"
#include "route.h"

namespace torch_dlpack_ext::op {

struct Call;

// Counts one more call on this thread for as long as it lives, since a kernel may call an operator.
// Every way into a kernel starts with one.
class NestedCall {
 public:
  DLX_INLINE NestedCall() noexcept { ++thread_.depth; }
  NestedCall(const NestedCall&) = delete;
  NestedCall& operator=(const NestedCall&) = delete;
  DLX_INLINE ~NestedCall() { --thread_.depth; }

  // Such a call takes the registered route, whose frames count towards Python's recursion limit.
  DLX_INLINE bool is_deep() const noexcept { return thread_.depth > kMostNested; }

  // The call that waits between the start of an autograd.Function and its forward.
  DLX_INLINE static Call*& awaiting_forward() noexcept { return of_this_thread().awaiting_forward; }

 private:
  static constexpr int kMostNested = 32;

  struct Thread {
    int depth;
    Call* awaiting_forward;
  };

  DLX_INLINE static Thread& of_this_thread() noexcept {
    static thread_local Thread thread;
    return thread;
  }

  Thread& thread_ = of_this_thread();
};

// NOLINTNEXTLINE(*-member-init): clearing `values` would cost more than the rest of a call
struct Call {
  DLX_INLINE explicit Call(const Route& route) : route(route) {}

  DLX_INLINE bool passes_autograd() const noexcept {
    return (compat::bits_of(active) & compat::bits_of(c10::autograd_dispatch_keyset)) != 0;
  }
  DLX_INLINE bool passes_version_bump() const noexcept {
    return active.has(c10::DispatchKey::ADInplaceOrView);
  }

  const Route& route;
  const LocalKeys thread;
  const NestedCall nested;
  const Lane* lane = nullptr;
  c10::DispatchKeySet active;  // the keys that the dispatcher would visit
  int gpu = -1;                // the index of the tensors' CUDA device; -1 on the CPU
  bool has_device_modes = false;
  uint64_t defaulted = 0;  // see Signature::find_defaulted()
  std::optional<at::StepCallbacks> observers;
  PyObject* values[kMostParameters];
  Temporaries<kMostParameters> converted;
};

}  // namespace torch_dlpack_ext::op
