// from_dlpack, step 2 of 4: the source's memory, ready on torch's current stream.
#pragma once

#include "import_options.h"

#include <dlx/core/tensor.h>

namespace torch_dlpack_ext::binding {

dlx::Tensor fetch(const ImportOptions& options);

// Whether the view starts in the tensor's memory, or where that would be if it were not missing.
bool lies_in_storage(const dlx::View& view, const at::Tensor& tensor);

}  // namespace torch_dlpack_ext::binding
