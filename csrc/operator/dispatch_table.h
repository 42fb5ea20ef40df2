// Whether the dispatcher still has the kernels that we registered for an operator.
//
// Anyone may register another at any time, from Python or C++, and the dispatcher tells nobody.
#pragma once

#include "../torch/compat.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstring>
#include <optional>

namespace torch_dlpack_ext::op {

inline const c10::impl::OperatorEntry& entry_of(const c10::OperatorHandle& handle);

// Reaches a private member as AutogradAccess does.
template <auto kDefinition>
struct EntryAccess {
  friend const c10::impl::OperatorEntry& entry_of(const c10::OperatorHandle& handle) {
    return (handle.*kDefinition)->op;
  }
};
template struct EntryAccess<&c10::OperatorHandle::operatorDef_>;

// The entries that a call with plain tensors of one backend passes through.
class WatchedKernels {
 public:
  // The operator has a kernel for `backend`.
  WatchedKernels(const c10::OperatorHandle& handle, c10::BackendComponent backend)
      : name_(c10::Dispatcher::singleton().registerName(handle.operator_name())),
        autocast_keys_(c10::getAutocastRelatedKeySetFromBackend(backend)),
        autocast_(&entry_of(handle).lookup(autocast_keys_)) {
    using c10::DispatchKey;
    const DispatchKey keys[kCount] = {DispatchKey::Dense, DispatchKey::BackendSelect,
                                      DispatchKey::ADInplaceOrView,
                                      DispatchKey::AutogradFunctionality};
    for (int at = 0; at < kCount; ++at) {
      live_[at] =
          &entry_of(handle).lookup(c10::DispatchKeySet(keys[at]) | c10::DispatchKeySet(backend));
      registered_[at] = *live_[at];
    }
  }

  DLX_INLINE bool are_unchanged() const noexcept {
    // A kernel begins with its functor and its boxed function.
    const auto same = [this](int at) {
      // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison)
      return std::memcmp(live_[at], &registered_[at], sizeof(c10::BoxedKernel)) == 0;
    };
    return same(0) && same(1) && same(2) && same(3);
  }

  DLX_INLINE bool casts_under(c10::DispatchKeySet active) const {
    return DLX_UNLIKELY((compat::bits_of(active) & compat::bits_of(autocast_keys_)) != 0) &&
           !autocast_->isFallthrough();
  }

 private:
  static constexpr int kCount = 4;

  c10::RegistrationHandleRAII name_;  // keeps the entry, also if the operator is deleted
  c10::DispatchKeySet autocast_keys_;
  const c10::KernelFunction* autocast_;
  const c10::KernelFunction* live_[kCount] = {};
  c10::KernelFunction registered_[kCount];  // also keeps their addresses from being reused
};

}  // namespace torch_dlpack_ext::op
