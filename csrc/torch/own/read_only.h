// Copy-on-write tensors on memory that must not be written.
// See "Ownership" in docs/architecture.md.
#pragma once

#include "../compat.h"

namespace torch_dlpack_ext {

// Puts a new tensor on a copy-on-write storage, which keeps its present one. Needs the GIL.
void make_copy_on_write(const at::Tensor& tensor);

// The storage that such a storage keeps, until its first write; else NULL.
c10::StorageImpl* read_only_original(c10::StorageImpl& storage) noexcept;

// Frees the read-only memory that only lazy clones still used, if they are gone. Needs the GIL.
void release_unshared_originals();

}  // namespace torch_dlpack_ext
