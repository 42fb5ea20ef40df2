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

// The calls that are running on one thread, since a kernel may call an operator.
struct CallStack {
  // Deeper calls take the registered route, whose frames count towards Python's recursion limit.
  static constexpr int kMostNested = 32;

  DLX_INLINE static CallStack& of_this_thread() noexcept {
    static thread_local CallStack stack;
    return stack;
  }

  int depth;
  Call* awaiting_forward;  // between the start of an autograd.Function and its forward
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
  CallStack& stack = CallStack::of_this_thread();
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
