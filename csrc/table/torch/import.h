// DLPack tensors as torch tensors.
#pragma once

#include "internals.h"

#include <dlx/core/tensor.h>
#include <dlx/core/view.h>
#include <dlx/libtorch/torch_rules.h>
#include <dlx/python/object.h>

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

using dlx::libtorch::find_reversed_axis;
using dlx::libtorch::is_misaligned;

}  // namespace torch_dlpack_ext
