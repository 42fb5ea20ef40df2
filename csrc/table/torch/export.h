// Owning exports.
#pragma once

#include "internals.h"

#include <dlx/core/tensor.h>

#include "describe.h"
#include "own/block_pool.h"
#include "own/hold.h"

namespace torch_dlpack_ext {

using Block = dlx::Block<Hold>;

// All but the deleter need the GIL.

DLX_NOINLINE Block* export_any(PyObject* object, Access access);

// As the block's own deleter, with the usual case inline.
inline void delete_tuned(DLManagedTensorVersioned* managed) noexcept {
  if (DLX_UNLIKELY(managed == nullptr)) return;
  auto* block = static_cast<Block*>(managed->manager_ctx);
  if (DLX_UNLIKELY(!compat::has_gil()) || DLX_UNLIKELY(!block->owner.release_beside_others())) {
    return block->destroy<BlockPool>();
  }
  BlockPool::recycle(block);
}

// Fills a block directly. Its time is that of the atomic steps on the storage's count and the pin
// plus the stores that they wait for, and a Builder's defaults would be a third of those stores.
DLX_INLINE Block* export_tuned(PyObject* object, const c10::TensorImpl& impl, Access access) {
  c10::StorageImpl& storage = *storage_of(impl);
  void* base =
      access == Access::kWrite ? writable_data(storage) : const_cast<void*>(readable_data(storage));
  Block* block =
      Block::create<BlockPool>(Hold::Of{object, &storage}, (impl.*Fields::kExtents).size());
  block->versioned.deleter = delete_tuned;
  if (access != Access::kWrite) block->versioned.flags = dlx::kReadOnly;
  try {
    Describer::describe_tuned(impl, base, block->versioned.dl_tensor);
  } catch (...) {
    block->destroy<BlockPool>();
    throw;
  }
  block->copy_extents();
  return block;
}

// kRead sets the read-only flag, and needs the versioned format.
DLX_INLINE dlx::Tensor export_tensor(PyObject* object, Access access = Access::kWrite,
                                     dlx::Format format = dlx::Format::kVersioned) {
  const c10::TensorImpl* impl = Describer::find_tuned(object);
  Block* block = DLX_UNLIKELY(impl == nullptr ||
                              (access != Access::kWrite && is_lazy_clone(*storage_of(*impl))))
                     ? export_any(object, access)
                     : export_tuned(object, *impl, access);
  return format == dlx::Format::kVersioned ? dlx::Tensor::adopt(&block->versioned)
                                           : dlx::Tensor::adopt(block->become_legacy<BlockPool>());
}

}  // namespace torch_dlpack_ext
