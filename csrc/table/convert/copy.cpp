#include "copy.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include <dlx/python/lifetime.h>

#include "../torch/aten_path.h"
#include "../torch/describe.h"
#include "../torch/dtypes.h"
#include "../torch/errors.h"
#include "../torch/import.h"
#include "torch_function.h"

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
  for (int32_t axis = 0; axis < source.rank(); ++axis) {
    strides[axis] = shape[axis] == 1 ? 0 : source.stride(axis);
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
    words.data = reinterpret_cast<void*>(source.address() - before);
    words.byte_offset = 0;
  }
  return alias(dlx::ValidView(words), /*is_read_only=*/false);
}

// An uninitialised tensor of the shape and dtype of `like`, on a multiple of `alignment` bytes.
at::Tensor empty_aligned(const at::Tensor& like, c10::Device device, int64_t alignment) {
  const auto gap = [alignment](const at::Tensor& tensor) {
    const auto start = reinterpret_cast<uintptr_t>(tensor.storage().data());
    return static_cast<int64_t>((alignment - start % alignment) % alignment);
  };
  if (at::Tensor exact = aten::empty(like.sizes(), like.scalar_type(), device); gap(exact) == 0) {
    return exact;
  }
  const at::Tensor padded =
      aten::empty({like.numel() + alignment / like.element_size()}, like.scalar_type(), device);
  return padded.narrow(0, gap(padded) / like.element_size(), like.numel()).view(like.sizes());
}

// Not every backend can wait for a stream, but each must finish a write before it reads it back.
void wait_for(const at::Tensor& written) {
  aten::empty({}, written.scalar_type(), c10::kCPU).copy_(written.as_strided({}, {}));
}

}  // namespace

at::Tensor copy_tensor(const dlx::ValidView& source, c10::Device target, size_t alignment,
                       bool source_is_tensor) {
  const c10::ScalarType dtype = DTypes::to_torch(source.dtype(), source.flags());
  const int64_t itemsize = DTypes::of(dtype).itemsize;
  DLTensor layout = source.raw();
  layout.strides = nullptr;
  try {
    at::Tensor copy;
    if (source.footprint().elements == 0) {
      copy = aten::empty({0}, c10::kByte, target);
    } else {
      c10::DimVector reversed;
      at::Tensor words = alias_as_words(source, reversed);
      const c10::Device origin = words.device();
      const dlx::python::GilRelease unlocked;
      const aten::PlainDispatch plain;
      if (!reversed.empty()) words = words.flip(reversed);
      copy = empty_aligned(
          words, target, std::lcm(std::max<int64_t>(static_cast<int64_t>(alignment), 1), itemsize));
      copy.copy_(words);
      // A foreign producer may reuse its memory at once, on a stream that does not wait for ours.
      if (!origin.is_cpu() && !target.is_cpu() && !source_is_tensor) wait_for(copy);
    }
    return tensor_on(StoragePtr::reclaim_copy(copy.storage().unsafeGetStorageImpl()), layout, dtype,
                     copy.storage_offset() * copy.element_size() / itemsize);
  } catch (...) {
    rethrow_as_refusal("copy the tensor");
  }
}

at::Tensor copy_with_strides(const dlx::ValidView& source, size_t alignment,
                             bool source_is_tensor) {
  const c10::Device device = Devices::to_torch(source.device());
  int64_t span = source.footprint().bytes_after / (dlx::element_bits(source.dtype()) / 8);
  if (span == 0 || span > source.footprint().elements) {
    return copy_tensor(source, device, alignment, source_is_tensor);
  }
  DLTensor flat = source.raw();
  flat.ndim = 1;
  flat.shape = &span;
  flat.strides = nullptr;
  const at::Tensor copy =
      copy_tensor(dlx::ValidView(flat, source.flags()), device, alignment, source_is_tensor);
  return tensor_on(StoragePtr::reclaim_copy(storage_of(*copy.unsafeGetTensorImpl())), source.raw(),
                   copy.scalar_type(), copy.storage_offset());
}

dlx::python::Ref resolve_values(PyObject* object) {
  const at::Tensor& tensor = unwrap(object);
  if (c10::StorageImpl* storage = storage_of(*tensor.unsafeGetTensorImpl());
      tensor.unsafeGetTensorImpl()->is_python_dispatch() && storage != nullptr &&
      readable_data(*storage) == nullptr) {
    const NoTorchFunction unseen;
    return dlx::python::checked(PyObject_CallMethod(object, "clone", nullptr));
  }
  if (!tensor._is_zerotensor()) {
    if (!tensor.is_conj() && !tensor.is_neg()) return {};
    DLTensor unused;
    Describer::describe(object, unused, Access::kCopy);  // torch would read past a short storage
  }
  try {
    const aten::PlainDispatch plain;
    return to_python(tensor.clone(c10::MemoryFormat::Contiguous));
  } catch (...) {
    rethrow_as_refusal("copy the tensor");
  }
}

}  // namespace torch_dlpack_ext
