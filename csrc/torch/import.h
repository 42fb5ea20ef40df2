// DLPack tensors as torch tensors.
#pragma once

#include "compat.h"

#include <dlx/python/object.h>
#include <dlx/tensor.h>
#include <dlx/view.h>

#include "storage_hold.h"

namespace torch_dlpack_ext {

// A plain tensor `offset` elements into `storage`. `layout` is valid, with no negative stride.
at::Tensor tensor_on(StoragePtr storage, const DLTensor& layout, c10::ScalarType dtype,
                     int64_t offset = 0);

// A tensor on the view's memory, which owns it only if the view is one of ours. Needs the GIL.
at::Tensor alias(const dlx::ValidView& view);

// For a tensor that Python has not seen yet. Needs the GIL.
dlx::python::Ref to_python(at::Tensor tensor);

// Gives the Python tensor made from alias() the ownership of `source`.
void adopt(PyObject* object, dlx::Tensor source) noexcept;

// The first axis with a negative stride, else -1.
int32_t find_reversed_axis(const DLTensor& tensor) noexcept;

// Whether the memory was adopted from one of our own exports.
bool is_reimported_export(const c10::DataPtr& memory) noexcept;

}  // namespace torch_dlpack_ext
