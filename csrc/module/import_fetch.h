// from_dlpack, step 2 of 4: the source's memory, ready on torch's current stream.
#pragma once

#include "import_options.h"

#include <dlx/tensor.h>

namespace torch_dlpack_ext::binding {

dlx::Tensor fetch(const ImportOptions& options);

}  // namespace torch_dlpack_ext::binding
