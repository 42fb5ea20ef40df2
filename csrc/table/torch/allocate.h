// Outputs from torch's allocators.
#pragma once

#include "internals.h"

#include <dlx/core/tensor.h>

namespace torch_dlpack_ext {

// Contiguous, on the device's current stream, and filled only where torch.empty fills. Needs no
// GIL.
dlx::Tensor allocate(const DLTensor& prototype);

// The same in torch's terms, with torch's exceptions. No size is negative.
StoragePtr allocate_storage(c10::IntArrayRef shape, c10::ScalarType dtype, c10::Device device);

}  // namespace torch_dlpack_ext
