// A torch tensor as a tvm-ffi object.
//
// It begins as a borrow that holds the memory, since another thread or a callback may point the
// tensor at other memory or resize it. A kernel may keep it or return it, and it then becomes an
// owning export.
#pragma once

#include "../../torch/compat.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <utility>

#include "../../torch/export.h"
#include "../values.h"
#include "tvm_ffi_abi.h"

namespace torch_dlpack_ext::op {

// All but the deleter needs the GIL.
class TensorObject {
 public:
  // For a dense CPU or CUDA tensor with no lazy bit. The caller keeps it alive, and calls settle()
  // after the kernel. With kRead, a copy-on-write tensor stays shared.
  DLX_INLINE static ffi::Object* borrow(PyObject* tensor, Access access) {
    const c10::TensorImpl& impl = *unwrap(tensor).unsafeGetTensorImpl();
    const auto& extents = impl.*Fields::kExtents;
    if (DLX_UNLIKELY(extents.size() > kMostAxes || storage_of(impl) == nullptr ||
                     Fields::has_custom_layout(impl) || !has_torch_allocation(*storage_of(impl)) ||
                     is_copy_on_write(*storage_of(impl)))) {
      return own(tensor, access);
    }
    void* base = writable_data(*storage_of(impl));
    TensorObject* self = spare();
    Describer::describe_tuned(impl, base, self->described_);
    // The kernel runs without the GIL, so it gets copies of the tensor's shape and strides.
    std::memcpy(self->shape_, extents.sizes_data(), sizeof(self->shape_));
    std::memcpy(self->strides_, extents.strides_data(), sizeof(self->strides_));
    self->described_.shape = self->shape_;
    self->described_.strides = self->strides_;
    self->hold_.emplace(StorageHold::Export{*storage_of(impl), tensor, Claim::Role::kExport});
    return self->take(tensor);
  }

  DLX_NOINLINE static ffi::Object* own(PyObject* tensor, Access access) {
    // Any other tensor goes out as in a bare call, so that it is recognised if it comes back.
    const bool stays_shared = access == Access::kRead && is_lazily_shared(unwrap(tensor));
    dlx::Tensor owner = export_tensor(tensor, stays_shared ? Access::kRead : Access::kWrite);
    TensorObject* self = spare();
    self->exported_ = owner.release();
    self->described_ = self->exported_->dl_tensor;
    return self->take(tensor);
  }

  DLX_INLINE static TensorObject* around(void* header) noexcept {
    return reinterpret_cast<TensorObject*>(static_cast<char*>(header) -
                                           offsetof(TensorObject, header_));
  }

  // Whether the caller has the only reference, so that no other thread can touch the counts.
  DLX_INLINE bool is_unshared() noexcept {
    return reinterpret_cast<std::atomic<uint64_t>&>(header_.counts)
               .load(std::memory_order_acquire) == ffi::Object::kOneStrongAndOneWeak;
  }

  // Makes an owner of a borrow that the kernel has kept.
  DLX_INLINE void settle() noexcept {
    if (DLX_UNLIKELY(!is_unshared()) && exported_ == nullptr) become_owner();
  }

  // Ends a borrow that the kernel has not kept. False, with nothing done, for any other.
  DLX_INLINE bool recycle() noexcept {
    if (DLX_UNLIKELY(!is_unshared() || exported_ != nullptr)) return false;
    // Releasing the hold may run Python code, which must not find this object among the spares.
    hold_.reset();
    next_spare_ = std::exchange(spares_, this);
    return true;
  }

 private:
  static constexpr size_t kMostAxes = C10_SIZES_AND_STRIDES_MAX_INLINE_SIZE;

  // The object stays on the list of spares until take(), so a refused tensor has nothing to undo.
  DLX_INLINE static TensorObject* spare() {
    if (DLX_UNLIKELY(spares_ == nullptr)) spares_ = new TensorObject;
    return spares_;
  }

  DLX_INLINE ffi::Object* take(PyObject* source) noexcept {
    spares_ = next_spare_;
    source_ = source;
    return &header_;
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): our own export has the right version
  static void destroy(void* header, int what_died) noexcept {
    TensorObject* self = around(header);
    if ((what_died & ffi::Object::kLastStrongDied) != 0) {
      dlx::Tensor::adopt(self->exported_);
      self->hold_.reset();
    }
    if ((what_died & ffi::Object::kLastWeakDied) != 0) delete self;
  }

  DLX_NOINLINE void become_owner() noexcept {
    try {
      exported_ = export_tensor(source_).release();
    } catch (...) {
      // Without an export, the borrow's own hold still keeps the memory alive.
      return;
    }
    // With the export's own arrays, the table knows the tensor when it comes back.
    const DLTensor& held = exported_->dl_tensor;
    if (held.ndim == described_.ndim && std::equal(held.shape, held.shape + held.ndim, shape_) &&
        std::equal(held.strides, held.strides + held.ndim, strides_)) {
      // Another thread may be reading the kept tensor. It must see their contents first.
      std::atomic_thread_fence(std::memory_order_release);
      described_.shape = held.shape;
      described_.strides = held.strides;
    }
  }

  // tvm-ffi reads the word before an object to learn whether its own allocator made it.
  [[maybe_unused]] void (*free_space_)(void*) = nullptr;
  ffi::Object header_{ffi::Object::kOneStrongAndOneWeak, ffi::kTensor, 0, destroy};
  DLTensor described_{};
  std::optional<StorageHold> hold_;  // of a borrow
  DLManagedTensorVersioned* exported_ = nullptr;
  PyObject* source_ = nullptr;  // valid during the call
  TensorObject* next_spare_ = nullptr;
  int64_t shape_[kMostAxes] = {};
  int64_t strides_[kMostAxes] = {};

#ifdef Py_GIL_DISABLED
  static inline thread_local TensorObject* spares_ = nullptr;
#else
  static inline TensorObject* spares_ = nullptr;
#endif
};

}  // namespace torch_dlpack_ext::op
