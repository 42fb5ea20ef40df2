#include "export.h"

#include <ATen/MapAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/COW.h>

#include "source_cycles.h"

namespace torch_dlpack_ext {
namespace {

bool owns_its_memory(c10::StorageImpl& storage) {
  const c10::DataPtr& memory = storage.data_ptr();
  // torch.load and shared memory leave no allocator. A linked storage already holds the
  // source; holding this tensor too would grow a chain with every round trip.
  return has_torch_allocation(storage) || memory.get() == nullptr ||
         memory.get_deleter() == c10::GetCPUAllocator()->raw_deleter() ||
         at::MapAllocator::fromDataPtr(memory) != nullptr || is_link(storage);
}

// A write to the source moves the source to new memory, so a reader needs a share of its own.
StoragePtr share_copy_on_write(c10::StorageImpl& storage, DLTensor& described) {
  StoragePtr share = c10::impl::cow::lazy_clone_storage(storage);
  if (described.data != nullptr) {
    const auto offset =
        static_cast<const char*>(described.data) - static_cast<const char*>(storage.data());
    described.data = static_cast<char*>(const_cast<void*>(share->data())) + offset;
  }
  return share;
}

// May point `described` at the memory that it holds.
StorageHold hold(PyObject* object, c10::StorageImpl* storage, DLTensor& described, Access access) {
  if (storage == nullptr) return {};
  try {
    StoragePtr held =
        access != Access::kWrite && c10::impl::cow::is_cow_data_ptr(storage->data_ptr())
            ? share_copy_on_write(*storage, described)
            : StoragePtr::reclaim_copy(storage);
    // Autograd takes over a gradient, and adds to it in place, unless the tensor itself is held.
    if (owns_its_memory(*storage) && !is_in_backward()) return StorageHold(std::move(held));
    watch_source_cycles();
    return {std::move(held), object};
  } catch (...) {
    rethrow_as_refusal("share the tensor's memory");
  }
}

}  // namespace

Block* export_any(PyObject* object, Access access) {
  DLTensor described;
  c10::StorageImpl* storage = Describer::describe(object, described, access);
  Block* block = Block::create<GilBlockPool>(hold(object, storage, described, access),
                                             static_cast<size_t>(described.ndim));
  block->versioned.dl_tensor = described;
  block->versioned.flags = access == Access::kWrite ? 0 : dlx::kReadOnly;
  block->copy_extents();
  return block;
}

}  // namespace torch_dlpack_ext
