// Owning exports.
#pragma once

#include "compat.h"

#include <dlx/tensor.h>

#include "describe.h"
#include "storage_hold.h"

namespace torch_dlpack_ext {

// The hold for a tensor that is shared copy-on-write, fake, or not from a torch allocator.
// May point `described` at the memory that it holds.
DLX_NOINLINE StorageHold hold_special(PyObject* object, c10::StorageImpl* storage,
                                      DLTensor& described, Access access);

// Memory that only the storage owns: torch's allocators set both, from_blob neither or one.
DLX_INLINE bool has_torch_allocation(c10::StorageImpl& storage) noexcept {
  return storage.allocator() != nullptr &&
         storage._mutable_data_ptr_no_checks().get_context() != nullptr;
}

// Needs the GIL. kRead sets the read-only flag.
DLX_INLINE dlx::Tensor export_tensor(PyObject* object, Access access = Access::kWrite,
                                     dlx::Format format = dlx::Format::kVersioned) {
  DLTensor described;
  c10::StorageImpl* storage = Describer::describe(object, described, access);
  const bool special =
      storage == nullptr || access != Access::kWrite || !has_torch_allocation(*storage);
  StorageBuilder builder(DLX_UNLIKELY(special) ? hold_special(object, storage, described, access)
                                               : StorageHold(StoragePtr::reclaim_copy(storage)),
                         described.ndim);
  const auto rank = static_cast<size_t>(described.ndim);
  return builder.data(described.data)
      .byte_offset(described.byte_offset)
      .dtype(described.dtype)
      .device(described.device)
      .flags(access == Access::kWrite ? 0 : dlx::kReadOnly)
      .shape(dlx::Extents(described.shape, rank))
      .strides(dlx::Extents(described.strides, rank))
      .build_unchecked(format);
}

}  // namespace torch_dlpack_ext
