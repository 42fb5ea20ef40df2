#include "export.h"

#include <ATen/MapAllocator.h>
#include <c10/core/impl/COW.h>

#include "own/read_only.h"

namespace torch_dlpack_ext {
namespace {

bool owns_its_memory(c10::StorageImpl& storage) {
  const c10::DataPtr& memory = storage.data_ptr();
  if (read_only_original(storage) != nullptr) return false;
  // torch.load and shared memory leave no allocator, and a link holds its memory's owner.
  return has_torch_allocation(storage) || memory.get() == nullptr ||
         Pins::is_from_cpu_allocator(memory) || at::MapAllocator::fromDataPtr(memory) != nullptr ||
         Links::hold_of(storage) != nullptr;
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
    const Claim::Role role =
        owns_its_memory(*storage) ? Claim::Role::kExport : Claim::Role::kForeignExport;
    if (access == Access::kWrite || !is_copy_on_write(*storage)) {
      return StorageHold(StorageHold::Export{*storage, object, role});
    }
    return StorageHold(
        StorageHold::Export{*share_copy_on_write(*storage, described), object, role});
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
