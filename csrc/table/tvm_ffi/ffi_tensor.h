// A torch tensor as a tvm-ffi object.
//
// It holds what an export does, since another thread or a callback may point the tensor at other
// memory or resize it, and since a kernel may keep it or return it.
#pragma once

#include "../torch/internals.h"

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>
#include <utility>

#include "../torch/export.h"
#include "tvm_ffi_abi.h"

namespace torch_dlpack_ext {

// All but the deleter needs the GIL.
class FfiTensor {
 public:
  // Throws what an export would. With kRead, a copy-on-write tensor stays shared.
  DLX_INLINE static FfiTensor& create(PyObject* tensor, Access access) {
    const c10::TensorImpl* tuned = Describer::find_tuned(tensor);
    if (DLX_UNLIKELY(tuned == nullptr || (tuned->*Fields::kExtents).size() > kMostAxes ||
                     is_copy_on_write(*storage_of(*tuned)))) {
      return around_export(tensor, access);
    }
    const c10::TensorImpl& impl = *tuned;
    const auto& extents = impl.*Fields::kExtents;
    void* base = writable_data(*storage_of(impl));
    FfiTensor* self = spare();
    Describer::describe_tuned(impl, base, self->described_);
    // The kernel runs without the GIL, so it gets copies of the tensor's shape and strides.
    std::memcpy(self->shape_, extents.sizes_data(), sizeof(self->shape_));
    std::memcpy(self->strides_, extents.strides_data(), sizeof(self->strides_));
    self->described_.shape = self->shape_;
    self->described_.strides = self->strides_;
    new (self->hold_) Hold(Hold::Of{tensor, storage_of(impl)});
    return self->take();
  }

  DLX_INLINE static FfiTensor* around(void* header) noexcept {
    return reinterpret_cast<FfiTensor*>(static_cast<char*>(header) - offsetof(FfiTensor, header_));
  }

  DLX_INLINE ffi::Object* object() noexcept { return &header_; }
  DLX_INLINE DLDevice device() const noexcept { return described_.device; }

  // Ends one that the kernel has not kept. False, with nothing done, for any other.
  DLX_INLINE bool recycle() noexcept {
    // With the only reference, no other thread can touch the counts.
    const uint64_t counts =
        reinterpret_cast<std::atomic<uint64_t>&>(header_.counts).load(std::memory_order_acquire);
    if (DLX_UNLIKELY(counts != ffi::Object::kOneStrongAndOneWeak)) return false;
    if (DLX_UNLIKELY(exported_ != nullptr)) return false;
    if (DLX_UNLIKELY(!hold().release_beside_others())) return false;
    next_spare_ = std::exchange(spares_.first, this);
    return true;
  }

 private:
  static constexpr size_t kMostAxes = C10_SIZES_AND_STRIDES_MAX_INLINE_SIZE;

  DLX_NOINLINE static FfiTensor& around_export(PyObject* tensor, Access access) {
    dlx::Tensor owner = export_tensor(tensor, access);
    FfiTensor* self = spare();
    self->exported_ = owner.release();
    self->described_ = self->exported_->dl_tensor;
    return self->take();
  }

  // The object stays on the list of spares until take(), so a refused tensor has nothing to undo.
  DLX_INLINE static FfiTensor* spare() {
    if (DLX_UNLIKELY(spares_.first == nullptr)) spares_.first = new FfiTensor;
    return spares_.first;
  }

  DLX_INLINE Hold& hold() noexcept { return *std::launder(reinterpret_cast<Hold*>(hold_)); }

  DLX_INLINE FfiTensor& take() noexcept {
    spares_.first = next_spare_;
    return *this;
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): our own export has the right version
  static void destroy(void* header, int what_died) noexcept {
    FfiTensor* self = around(header);
    if ((what_died & ffi::Object::kLastStrongDied) != 0) {
      if (!dlx::Tensor::adopt(self->exported_)) self->hold().~Hold();
    }
    if ((what_died & ffi::Object::kLastWeakDied) != 0) delete self;
  }

  // tvm-ffi reads the word before an object to learn whether its own allocator made it.
  [[maybe_unused]] void (*free_space_)(void*) = nullptr;
  ffi::Object header_{ffi::Object::kOneStrongAndOneWeak, ffi::kTensor, 0, destroy};
  DLTensor described_{};
  // It has one of these two. With std::optional, g++ would not inline the making of a hold.
  alignas(Hold) char hold_[sizeof(Hold)] = {};
  DLManagedTensorVersioned* exported_ = nullptr;
  FfiTensor* next_spare_ = nullptr;
  int64_t shape_[kMostAxes] = {};
  int64_t strides_[kMostAxes] = {};

  struct Spares {
    FfiTensor* first;
#ifdef Py_GIL_DISABLED
    ~Spares() {
      while (first != nullptr) delete std::exchange(first, first->next_spare_);
    }
  };
  static inline thread_local Spares spares_{};
#else
  };
  static inline Spares spares_{};
#endif
};

}  // namespace torch_dlpack_ext
