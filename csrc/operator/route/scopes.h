// Changes of a thread's state that last for a scope.
#pragma once

#include "../dispatcher_internals.h"

#include <ATen/ThreadLocalState.h>

#include <thread>
#include <utility>

namespace torch_dlpack_ext::op {

// Without modes, transforms or hooks. For an at::ThreadLocalStateGuard.
inline const at::ThreadLocalState& state_of_a_new_thread() {
  static const at::ThreadLocalState* const fresh = [] {
    const at::ThreadLocalState* state = nullptr;
    std::thread([&state] { state = new at::ThreadLocalState; }).join();
    return state;
  }();
  return *fresh;
}

// Excludes dispatch keys for a scope. Whatever else changes meanwhile stays so.
class Excluded {
 public:
  DLX_INLINE Excluded(const LocalKeys& thread, c10::DispatchKeySet keys)
      : thread_(thread), added_(keys - thread.get().excluded_) {
    thread_.set_excluded(thread_.get().excluded_ | added_);
  }
  Excluded(const Excluded&) = delete;
  Excluded& operator=(const Excluded&) = delete;
  DLX_INLINE ~Excluded() { thread_.set_excluded(thread_.get().excluded_ - added_); }

 private:
  LocalKeys thread_;
  c10::DispatchKeySet added_;
};

// Gives a variable another value for a scope.
template <class Value>
class Assigned {
 public:
  DLX_INLINE Assigned(Value& variable, Value value)
      : variable_(variable), before_(std::exchange(variable, std::move(value))) {}
  Assigned(const Assigned&) = delete;
  Assigned& operator=(const Assigned&) = delete;
  DLX_INLINE ~Assigned() { variable_ = before_; }

 private:
  Value& variable_;
  Value before_;
};

}  // namespace torch_dlpack_ext::op
