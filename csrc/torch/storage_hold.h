// What an export or an allocation of ours owns, and how it is recognised when it comes back.
#pragma once

#include "compat.h"

#include <cstdint>
#include <utility>

#include <dlx/builder.h>
#include <dlx/python/lifetime.h>

#include "block_pool.h"
#include "errors.h"
#include "flat_release.h"
#include "held_source.h"

namespace torch_dlpack_ext {

using StoragePtr = c10::intrusive_ptr<c10::StorageImpl>;

// The storage rather than the tensor: a tensor can be pointed at other memory, and from torch 2.10
// its second reference takes the GIL. Destroyed on any thread, at any time.
class StorageHold {
 public:
  StorageHold() noexcept = default;
  DLX_INLINE explicit StorageHold(StoragePtr storage) noexcept
      : storage_(std::move(storage)), base_(data_of(*storage_)) {}
  DLX_INLINE explicit StorageHold(c10::StorageImpl& storage) noexcept
      : storage_(StoragePtr::reclaim_copy(&storage)), base_(data_of(storage)) {}
  // Also holds the Python tensor. Needs the GIL.
  StorageHold(StoragePtr storage, PyObject* source) : StorageHold(std::move(storage)) {
    source_ = HeldSource::create(source);
  }
  StorageHold(StorageHold&& other) noexcept
      : source_(std::exchange(other.source_, nullptr)),
        storage_(std::move(other.storage_)),
        base_(other.base_) {}
  DLX_INLINE ~StorageHold() {
    if (storage_ && DLX_UNLIKELY(source_ != nullptr || dlx::python::ShutdownGuard::is_closing() ||
                                 compat::release_may_enter_python(storage_))) {
      release_guarded();
    }
  }

  // Empty for a FakeTensor.
  const StoragePtr& storage() const noexcept { return storage_; }
  // NULL unless the Python tensor is held.
  HeldSource* source() const noexcept { return source_; }

  // Whether the storage has been given other memory since the hold was taken.
  bool has_moved() const noexcept { return data_of(*storage_) != base_; }

 private:
  DLX_INLINE static const void* data_of(c10::StorageImpl& storage) noexcept {
    return storage._mutable_data_ptr_no_checks().get();
  }

  // Once the process is ending, torch's allocators may be gone: leave the memory.
  static void release_storage(void* storage) noexcept {
    if (const dlx::python::ShutdownGuard alive; alive)
      StoragePtr::reclaim(static_cast<c10::StorageImpl*>(storage));
  }

  DLX_NOINLINE void release_guarded() noexcept {
    if (source_ == nullptr) return release_storage(storage_.release());
    release_flat(release_storage, storage_.release());
    release_flat(HeldSource::destroy, source_);
  }

  HeldSource* source_ = nullptr;
  StoragePtr storage_;
  const void* base_ = nullptr;
};

[[noreturn]] DLX_COLD inline void refuse_moved_storage() {
  refuse("the exported memory is gone: its storage was resized or moved; export the tensor again");
}

using Block = dlx::Block<StorageHold>;

// The pool for callers that hold the GIL.
struct GilBlockPool : BlockPool {
#ifndef Py_GIL_DISABLED
  DLX_INLINE static void* allocate(size_t bytes, size_t /*alignment*/) {
    return allocate_serially(bytes);
  }
#endif
};

// The hold behind `tensor`, if it is one of our live tensors or an unchanged copy of its struct.
DLX_INLINE const StorageHold* find_own(const DLTensor& tensor) noexcept {
  const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.shape) - sizeof(Block);
  if (!BlockPool::is_live(address)) return nullptr;
  const auto* block = reinterpret_cast<const Block*>(address);
  const DLTensor& own = block->tensor();
  const bool unchanged = own.data == tensor.data && own.byte_offset == tensor.byte_offset &&
                         own.ndim == tensor.ndim && own.strides == tensor.strides &&
                         dlx::same(own.dtype, tensor.dtype) && dlx::same(own.device, tensor.device);
  return unchanged ? &block->owner : nullptr;
}

}  // namespace torch_dlpack_ext
