// Outputs from torch's allocators.
#pragma once

#include "compat.h"

#include <dlx/tensor.h>

namespace torch_dlpack_ext {

// Uninitialised and contiguous, on the device's current stream. Needs no GIL.
dlx::Tensor allocate(const DLTensor& prototype);

}  // namespace torch_dlpack_ext
