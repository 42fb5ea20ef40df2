// Copies of foreign tensors, for layouts and devices that torch cannot alias.
#pragma once

#include "compat.h"

#include <dlx/view.h>

namespace torch_dlpack_ext {

// A contiguous copy on `target`; strides may be negative. The source may be freed on return:
// this waits for the GPU, unless it is a torch tensor, whose copy is as safe as its clone().
// Needs the GIL, and releases it while it copies.
at::Tensor copy_tensor(const dlx::ValidView& source, c10::Device target, bool source_is_tensor);

}  // namespace torch_dlpack_ext
