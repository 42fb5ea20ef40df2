// What an export or an allocation of ours owns, and how it is recognised when it comes back.
#pragma once

#include "compat.h"

#include <cstdint>
#include <utility>

#include <dlx/builder.h>
#include <dlx/python/lifetime.h>

#include "block_pool.h"

namespace torch_dlpack_ext {

using StoragePtr = c10::intrusive_ptr<c10::StorageImpl>;

// The storage rather than the tensor: a tensor can be pointed at other memory, and from torch 2.10
// its second reference takes the GIL. Destroyed on any thread, at any time.
class StorageHold {
 public:
  // `source` is for memory whose real owner may hang on the Python tensor.
  DLX_INLINE explicit StorageHold(StoragePtr storage, dlx::python::KeepAlive source = {}) noexcept
      : source_(std::move(source)), storage_(std::move(storage)) {}
  DLX_INLINE explicit StorageHold(c10::StorageImpl& storage) noexcept
      : storage_(StoragePtr::reclaim_copy(&storage)) {}
  StorageHold(StorageHold&&) noexcept = default;
  DLX_INLINE ~StorageHold() {
    if (storage_ && DLX_UNLIKELY(source_.get() != nullptr || Pass::is_closing() ||
                                 compat::release_may_enter_python(storage_))) {
      release_guarded(storage_.release());
    }
  }

  // Empty for a FakeTensor.
  const StoragePtr& storage() const noexcept { return storage_; }
  bool holds_source() const noexcept { return source_.get() != nullptr; }

 private:
  using Pass = dlx::python::detail::PythonPass;

  // Without a pass the process is ending, and torch's allocators may be gone: leave the memory.
  DLX_NOINLINE static void release_guarded(c10::StorageImpl* storage) noexcept {
    if (const Pass pass; pass) StoragePtr::reclaim(storage);
  }

  dlx::python::KeepAlive source_;
  StoragePtr storage_;
};

using Block = dlx::detail::Block<StorageHold>;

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
