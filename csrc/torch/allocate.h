// Outputs from torch's allocators.
#pragma once

#include "compat.h"

#include <dlx/tensor.h>

namespace torch_dlpack_ext {

// Contiguous, on the device's current stream, and filled only where torch.empty fills. Needs no
// GIL.
dlx::Tensor allocate(const DLTensor& prototype);

}  // namespace torch_dlpack_ext
