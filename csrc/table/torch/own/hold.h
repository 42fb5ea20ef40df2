// What an export owns. "Ownership" in docs/architecture.md gives the reasons.
#pragma once

#include "../internals.h"

#include <dlx/python/lifetime.h>

#include "flat_release.h"
#include "pin.h"

namespace torch_dlpack_ext {

// The tensor, its storage and a pin. It is made with the GIL, and destroyed on any thread.
class Hold {
 public:
  struct Of {
    PyObject* tensor;
    c10::StorageImpl* storage;  // NULL for a FakeTensor
  };

  // The pin comes first, since only it can fail.
  DLX_INLINE explicit Hold(Of source)
      : pin_(source.storage != nullptr ? Pin(*source.storage) : Pin()),
        storage_(source.storage),
        tensor_(HeldTensor::take(source.tensor)) {
    if (storage_ != nullptr) c10::raw::intrusive_ptr::incref(storage_);
  }
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;
  DLX_INLINE ~Hold() {
    if (tensor_ != nullptr) release();
  }

  // The usual end, in which nothing dies. False, with nothing done, for any other. Needs the GIL.
  DLX_INLINE bool release_beside_others() noexcept {
    // Joined in one condition, these tests become jumps that are taken in the usual case with g++.
    if (DLX_UNLIKELY(dlx::python::ShutdownGuard::is_closing())) return false;
    if (DLX_UNLIKELY(storage_ == nullptr)) return false;
    if (DLX_UNLIKELY(c10::raw::intrusive_ptr::use_count(storage_) == 1)) return false;
    if (DLX_UNLIKELY(HeldTensor::is_last(tensor_))) return false;
    pin_.release();
    StoragePtr::reclaim(storage_);
    HeldTensor::drop(std::exchange(tensor_, nullptr));
    return true;
  }

 private:
  // Once the process is ending, Python and torch's allocators may be gone, so all is left to it.
  DLX_NOINLINE void release() noexcept {
    const dlx::python::ShutdownGuard alive;
    if (!alive) return;
    pin_.release();
    FlatRelease& flat = FlatRelease::of_this_thread();
    flat.run(drop_storage, storage_);
    flat.run(drop_tensor, tensor_);
  }

  static void drop_storage(void* storage) noexcept {
    StoragePtr::reclaim(static_cast<c10::StorageImpl*>(storage));
  }

  static void drop_tensor(void* tensor) noexcept {
    if constexpr (HeldTensor::kNeedsGil) {
      const dlx::python::GilLock locked;
      HeldTensor::drop(tensor);
    } else {
      HeldTensor::drop(tensor);
    }
  }

  Pin pin_;
  c10::StorageImpl* storage_;
  void* tensor_;
};

}  // namespace torch_dlpack_ext
