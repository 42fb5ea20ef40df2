// Copies, for values, layouts and devices that cannot be shared.
#pragma once

#include "compat.h"

#include <cstddef>

#include <dlx/python/object.h>
#include <dlx/view.h>

namespace torch_dlpack_ext {

// A contiguous copy on `target` that starts on a multiple of `alignment`, unless that is 0.
// Strides may be negative. The source may be freed on return: this waits for the GPU, unless the
// source is a torch tensor, whose copy is as safe as its clone(). Needs the GIL, and releases it
// while it copies.
at::Tensor copy_tensor(const dlx::ValidView& source, c10::Device target, size_t alignment,
                       bool source_is_tensor);

// A copy by torch of a tensor whose values are not in its memory: one with a lazy sign, a
// ZeroTensor or a wrapper subclass. Empty for any other tensor. Needs the GIL.
dlx::python::Ref resolve_values(PyObject* tensor);

}  // namespace torch_dlpack_ext
