// Exports, borrowed and owning.
#pragma once

#include "compat.h"

#include <dlx/tensor.h>

#include "describe.h"
#include "link.h"
#include "own/storage_hold.h"
#include "sweep.h"

namespace torch_dlpack_ext {

// All need the GIL.

DLX_INLINE void borrow_tensor(PyObject* object, DLTensor& out) {
  const c10::TensorImpl* impl = Describer::find_tuned(object);
  if (impl != nullptr && !Links::may_dangle(*storage_of(*impl))) {
    Describer::describe_tuned(*impl, writable_data(*storage_of(*impl)), out);
  } else {
    Describer::describe(object, out, Access::kWrite);
  }
}

// Leaves a copy-on-write tensor shared.
DLX_INLINE void borrow_tensor_read_only(PyObject* object, DLTensor& out) {
  const c10::TensorImpl* impl = Describer::find_tuned(object);
  if (impl != nullptr && !Links::may_dangle(*storage_of(*impl))) {
    Describer::describe_tuned(*impl, const_cast<void*>(readable_data(*storage_of(*impl))), out);
  } else {
    Describer::describe(object, out, Access::kRead);
  }
}

// Memory that only the storage owns: torch's allocators set both, from_blob neither or one.
DLX_INLINE bool has_torch_allocation(c10::StorageImpl& storage) noexcept {
  return storage.allocator() != nullptr &&
         storage._mutable_data_ptr_no_checks().get_context() != nullptr;
}

DLX_NOINLINE Block* export_any(PyObject* object, Access access);

// As the block's own deleter, with the usual case inline.
inline void delete_tuned(DLManagedTensorVersioned* managed) noexcept {
  if (DLX_UNLIKELY(managed == nullptr)) return;
  auto* block = static_cast<Block*>(managed->manager_ctx);
  if (DLX_UNLIKELY(!block->owner.release_beside_source())) return block->destroy<GilBlockPool>();
  GilBlockPool::deallocate(block, alignof(Block));
}

// Fills a block directly. Its time is that of the two atomic steps on the storage's count plus the
// stores that they wait for, and a Builder's defaults would be a third of those stores.
DLX_INLINE Block* export_tuned(PyObject* object, const c10::TensorImpl& impl, Access access) {
  c10::StorageImpl& storage = *storage_of(impl);
  void* base =
      access == Access::kWrite ? writable_data(storage) : const_cast<void*>(readable_data(storage));
  Block* block = Block::create<GilBlockPool>(
      StorageHold::Export{storage, object, Claim::Role::kExport}, (impl.*Fields::kExtents).size());
  block->versioned.deleter = delete_tuned;
  if (access != Access::kWrite) block->versioned.flags = dlx::kReadOnly;
  try {
    Describer::describe_tuned(impl, base, block->versioned.dl_tensor);
  } catch (...) {
    block->destroy<GilBlockPool>();
    throw;
  }
  block->copy_extents();
  return block;
}

// kRead sets the read-only flag, and needs the versioned format.
DLX_INLINE dlx::Tensor export_tensor(PyObject* object, Access access = Access::kWrite,
                                     dlx::Format format = dlx::Format::kVersioned) {
  tidy_claims();
  const c10::TensorImpl* impl = Describer::find_tuned(object);
  Block* block = DLX_UNLIKELY(impl == nullptr || !has_torch_allocation(*storage_of(*impl)) ||
                              is_copy_on_write(*storage_of(*impl)))
                     ? export_any(object, access)
                     : export_tuned(object, *impl, access);
  return format == dlx::Format::kVersioned
             ? dlx::Tensor::adopt(&block->versioned)
             : dlx::Tensor::adopt(block->become_legacy<GilBlockPool>());
}

}  // namespace torch_dlpack_ext
