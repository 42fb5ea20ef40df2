// DLPack tensors as torch tensors.
#pragma once

#include "internals.h"

#include <dlx/python/object.h>
#include <dlx/tensor.h>
#include <dlx/view.h>

#include "new_tensor.h"

namespace torch_dlpack_ext {

// Lets an export pin imported memory. Needs the GIL.
void initialize_imports();

// A tensor on the view's memory, which it does not own yet. Read-only memory becomes copy-on-write
// where can_copy_on_write() says so, and is shared elsewhere. Needs the GIL.
at::Tensor alias(const dlx::ValidView& view, bool is_read_only);

// For a tensor that Python has not seen yet. Needs the GIL.
dlx::python::Ref to_python(at::Tensor tensor);

// Gives the Python tensor made from alias() the ownership of `source`.
void adopt(PyObject* object, dlx::Tensor source) noexcept;

// The first axis with a negative stride, else -1. A stride is unused where no element lies along
// it.
DLX_INLINE int32_t find_reversed_axis(const dlx::ValidView& view, bool unused_too) noexcept {
  const dlx::Extents strides = view.strides();
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (DLX_UNLIKELY(strides[axis] < 0) &&
        (unused_too || (view.shape()[axis] > 1 && view.footprint().elements != 0))) {
      return static_cast<int32_t>(axis);
    }
  }
  return -1;
}

// Whether torch's kernels would crash. A CPU loads anything but a 16-byte element from any address.
DLX_INLINE bool is_misaligned(const dlx::ValidView& view) {
  const auto bytes = static_cast<size_t>(dlx::element_bits(view.dtype()) / 8);
  return (bytes == 16 || !dlx::is_host(view.device().device_type)) && !view.is_aligned(bytes);
}

}  // namespace torch_dlpack_ext
