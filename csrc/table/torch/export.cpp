#include "export.h"

namespace torch_dlpack_ext {
namespace {

// A write to a lazy clone moves it to new memory, so a reader needs a share of its own. This may
// point `described` at other memory, since torch is free to copy at once.
StoragePtr share_lazy_clone(c10::StorageImpl& storage, DLTensor& described) {
  try {
    StoragePtr share = lazy_clone_of(storage);
    if (described.data != nullptr) {
      const auto offset =
          static_cast<const char*>(described.data) - static_cast<const char*>(storage.data());
      described.data = static_cast<char*>(const_cast<void*>(share->data())) + offset;
    }
    return share;
  } catch (...) {
    rethrow_as_refusal("share the tensor's memory");
  }
}

}  // namespace

Block* export_any(PyObject* object, Access access) {
  DLTensor described;
  c10::StorageImpl* storage = Describer::describe(object, described, access);
  StoragePtr share;
  if (storage != nullptr && is_lazy_clone(*storage)) share = share_lazy_clone(*storage, described);
  Block* block = Block::create<BlockPool>(Hold::Of{object, share ? share.get() : storage},
                                          static_cast<size_t>(described.ndim));
  block->versioned.dl_tensor = described;
  block->versioned.flags = access == Access::kWrite ? 0 : dlx::kReadOnly;
  block->copy_extents();
  return block;
}

}  // namespace torch_dlpack_ext
