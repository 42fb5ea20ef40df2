// Our own exports and allocations, coming back as tensors.
// See "Ownership" in docs/architecture.md.
#pragma once

#include "compat.h"

#include <dlx/view.h>

#include "own/storage_hold.h"

namespace torch_dlpack_ext {

// All need the GIL.

// A tensor that holds what it needs of `hold`, whose export `view` describes. It shares the
// source's version counter.
at::Tensor restore(const dlx::ValidView& view, StorageHold& hold, c10::ScalarType dtype);

// The same on a link in every case, and with a version counter of its own. The view has elements.
at::Tensor restore_apart(const dlx::ValidView& view, StorageHold& hold, c10::ScalarType dtype);

// Makes a write to `result` count as one to `source`, as detach() does.
void share_version(const at::Tensor& result, const at::Tensor& source);

}  // namespace torch_dlpack_ext
