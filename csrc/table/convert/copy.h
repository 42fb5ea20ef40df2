// Copies, for values, layouts and devices that cannot be shared.
#pragma once

#include "../torch/internals.h"

#include <cstddef>

#include <dlx/core/view.h>
#include <dlx/python/object.h>

namespace torch_dlpack_ext {

// A contiguous copy on `target` that starts on a multiple of `alignment`, unless that is 0.
// Strides may be negative. The source may be freed on return: this waits for its device, unless the
// source is a torch tensor, whose copy is as safe as its clone(). Needs the GIL, and releases it
// while it copies.
at::Tensor copy_tensor(const dlx::ValidView& source, c10::Device target, size_t alignment,
                       bool source_is_tensor);

// The same on the source's device, and with its strides, none of which is negative. So a broadcast
// array does not grow. An array with gaps between its elements is made contiguous instead.
at::Tensor copy_with_strides(const dlx::ValidView& source, size_t alignment, bool source_is_tensor);

// A copy by torch of a tensor whose values are not in its memory: one with a lazy sign, a
// ZeroTensor or a wrapper subclass. Empty for any other tensor. Needs the GIL.
dlx::python::Ref resolve_values(PyObject* tensor);

}  // namespace torch_dlpack_ext
