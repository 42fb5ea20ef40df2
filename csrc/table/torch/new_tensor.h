// Making a tensor on a storage, without the dispatcher.
#pragma once

#include "internals.h"

#include <algorithm>
#include <utility>

namespace torch_dlpack_ext {

// A plain tensor `offset` elements into `storage`. `layout` is valid, with no negative stride.
inline at::Tensor tensor_on(StoragePtr storage, const DLTensor& layout, c10::ScalarType dtype,
                            int64_t offset = 0) {
  const c10::Device device = storage->device();
  const c10::DispatchKeySet keys =
      device.is_cpu() ? c10::DispatchKeySet(c10::DispatchKey::CPU)
                      : c10::DispatchKeySet(c10::computeDispatchKey(dtype, c10::kStrided, device));
  auto made = c10::make_intrusive<c10::TensorImpl>(c10::Storage(std::move(storage)), keys,
                                                   caffe2::TypeMeta::fromScalarType(dtype));
  c10::TensorImpl& impl = *made;
  auto& extents = impl.*Fields::kExtents;
  // Growing by a constant spares two calls of memset, and shrinking is free.
  if (extents.size() == 1) extents.resize(C10_SIZES_AND_STRIDES_MAX_INLINE_SIZE);
  extents.resize(static_cast<size_t>(layout.ndim));
  int64_t* const sizes = extents.sizes_data();
  int64_t* const strides = extents.strides_data();
  int64_t elements = 1;
  int64_t row_major_stride = 1;
  bool row_major = true;
  for (int32_t axis = layout.ndim - 1; axis >= 0; --axis) {
    const int64_t size = layout.shape[axis];
    const int64_t stride = layout.strides != nullptr ? layout.strides[axis] : row_major_stride;
    sizes[axis] = size;
    strides[axis] = stride;
    row_major &= stride == row_major_stride;
    elements *= size;
    row_major_stride *= std::max<int64_t>(size, 1);
  }
  impl.*Fields::kElements = elements;
  impl.*Fields::kOffset = offset;
  // A new impl is flagged row-major. Ranks 4 and 5 may be channels-last as well.
  if (!row_major || layout.ndim == 4 || layout.ndim == 5) Fields::refresh_layout_flags(impl);
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>(std::move(made)));
}

}  // namespace torch_dlpack_ext
