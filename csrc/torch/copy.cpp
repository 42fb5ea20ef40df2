#include "copy.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <cstdlib>

#include <dlx/python/lifetime.h>

#include "aten_path.h"
#include "dtypes.h"
#include "errors.h"
#include "import.h"

namespace torch_dlpack_ext {
namespace {

// The source as integers with a last axis per element, and its reversed axes turned around:
// every backend can flip and copy those, whatever the dtype and the alignment.
at::Tensor alias_as_words(const dlx::ValidView& source, c10::DimVector& reversed) {
  const int64_t itemsize = dlx::element_bits(source.dtype()) / 8;
  int64_t word = std::min<int64_t>(itemsize, 8);
  while (!source.is_aligned(static_cast<size_t>(word))) word /= 2;

  c10::DimVector shape(source.shape().begin(), source.shape().end());
  c10::DimVector strides(shape.size());
  dlx::detail::fill_row_major(shape.data(), source.rank(), strides.data());
  std::copy(source.strides().begin(), source.strides().end(), strides.begin());
  for (int32_t axis = 0; axis < source.rank(); ++axis) {
    if (shape[axis] == 1) strides[axis] = 0;
    if (strides[axis] < 0) reversed.push_back(axis);
    strides[axis] = std::abs(strides[axis]) * (itemsize / word);
  }
  if (word != itemsize) {
    shape.push_back(itemsize / word);
    strides.push_back(1);
  }

  DLTensor words = source.raw();
  words.ndim = static_cast<int32_t>(shape.size());
  words.shape = shape.data();
  words.strides = strides.data();
  words.dtype = {kDLInt, static_cast<uint8_t>(word * 8), 1};
  const int64_t before = source.footprint().bytes_before;
  if (dlx::has_opaque_data(words.device.device_type)) {
    words.byte_offset -= before;
  } else {
    words.data = static_cast<char*>(words.data) + words.byte_offset - before;
    words.byte_offset = 0;
  }
  return alias(dlx::ValidView(words));
}

}  // namespace

at::Tensor copy_tensor(const dlx::ValidView& source, c10::Device target, bool source_is_tensor) {
  const c10::ScalarType dtype = DTypes::to_torch(source.dtype(), source.flags());
  DLTensor layout = source.raw();
  layout.strides = nullptr;
  try {
    at::Tensor words;
    if (source.footprint().elements == 0) {
      words = aten::empty({0}, c10::kByte, target);
    } else {
      c10::DimVector reversed;
      words = alias_as_words(source, reversed);
      const c10::Device origin = words.device();
      const dlx::python::detail::GilRelease unlocked;
      const aten::PlainDispatch plain;
      if (!reversed.empty()) words = words.flip(reversed);
      words = words
                  .to(target, words.scalar_type(), /*non_blocking=*/false,
                      /*copy=*/reversed.empty(), c10::MemoryFormat::Contiguous)
                  .contiguous();
      // A foreign producer may reuse its memory at once, on a stream that does not wait for ours.
      if (origin.is_cuda() && !source_is_tensor) {
        c10::impl::getDeviceGuardImpl(origin.type())->getStream(origin).synchronize();
      }
    }
    return tensor_on(StoragePtr::reclaim_copy(words.storage().unsafeGetStorageImpl()), layout,
                     dtype);
  } catch (...) {
    rethrow_as(dlx::ErrorKind::kBuffer, "copy the tensor");
  }
}

}  // namespace torch_dlpack_ext
