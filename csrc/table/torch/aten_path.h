// The general path: ATen's own converter, for devices that have no tuned one.
#pragma once

#include "internals.h"

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <dlx/core/view.h>

namespace torch_dlpack_ext::aten {

// For a scope, operators run the backend's kernel: no mode, transform or autograd sees them.
class PlainDispatch {
 public:
  PlainDispatch();

 private:
  c10::impl::ForceDispatchKeyGuard guard_;
};

// Sets `out`'s data, byte_offset and device. The tensor has passed the export checks.
void locate(const at::Tensor& tensor, DLTensor& out);

// A tensor on the view's memory that does not own it. The view has passed the import checks.
at::Tensor alias(const dlx::ValidView& view, c10::Device device, c10::ScalarType dtype);

at::Tensor empty(c10::IntArrayRef shape, c10::ScalarType dtype, c10::Device device,
                 bool pinned = false);

}  // namespace torch_dlpack_ext::aten
