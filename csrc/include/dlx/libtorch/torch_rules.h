// What torch's tensors cannot be or hold. It needs only torch's c10, so that the exchange table
// and libtorch.h refuse the same things in the same words.
#pragma once

#include <c10/core/DispatchKeySet.h>
#include <c10/core/StorageImpl.h>

#include <cstddef>
#include <cstdint>

#include "../core/device.h"
#include "../core/error.h"
#include "../core/overlap.h"
#include "../core/view.h"

DLX_BEGIN_NAMESPACE
namespace libtorch {

// Throws if one of these keys stands between a tensor's memory and its values, in a known way.
DLX_COLD inline void refuse_known_keys(c10::DispatchKeySet keys) {
  using c10::DispatchKey;
  using c10::DispatchKeySet;
  struct Refusal {
    DispatchKeySet keys;
    const char* message;
  };
  static constexpr Refusal kRefusals[] = {
      {DispatchKeySet({DispatchKey::FuncTorchBatched, DispatchKey::Batched,
                       DispatchKey::FuncTorchGradWrapper, DispatchKey::Functionalize}),
       "the tensor is a vmap, grad or functionalize wrapper with no memory of its own; "
       "call the kernel from a torch.library custom op"},
      {DispatchKeySet(DispatchKey::NestedTensor), "the tensor is nested; pass its values()"},
      {DispatchKeySet({DispatchKey::Sparse, DispatchKey::SparseCsr}),
       "the tensor is sparse; pass to_dense(), or its values and indices"},
      {DispatchKeySet(DispatchKey::MkldnnCPU), "the tensor has mkldnn layout; pass to_dense()"},
      {DispatchKeySet(DispatchKey::Quantized),
       "the tensor is quantized; pass dequantize() or int_repr()"},
      {DispatchKeySet(DispatchKey::ZeroTensor),
       "the tensor is a ZeroTensor with no memory; pass clone()"},
      {DispatchKeySet(DispatchKey::Conjugate),
       "the tensor has the conjugate bit set, which DLPack cannot express; pass resolve_conj()"},
      {DispatchKeySet(DispatchKey::Negative),
       "the tensor has the negative bit set, which DLPack cannot express; pass resolve_neg()"},
  };
  for (Refusal refusal : kRefusals) {
    if ((keys.raw_repr() & refusal.keys.raw_repr() & ~c10::full_backend_mask) != 0) {
      fail(ErrorKind::kBuffer, refusal.message);
    }
  }
}

// The first axis with a negative stride, else -1. A stride is unused where no element lies along
// it.
DLX_INLINE int32_t find_reversed_axis(const ValidView& view, bool unused_too) noexcept {
  const Extents strides = view.strides();
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (DLX_UNLIKELY(strides[axis] < 0) &&
        (unused_too || (view.shape()[axis] > 1 && view.footprint().elements != 0))) {
      return static_cast<int32_t>(axis);
    }
  }
  return -1;
}

// Whether torch's kernels would crash. A CPU loads anything but a 16-byte element from any address.
DLX_INLINE bool is_misaligned(const ValidView& view) {
  const auto bytes = static_cast<size_t>(element_bits(view.dtype()) / 8);
  return (bytes == 16 || !is_host(view.device().device_type)) && !view.is_aligned(bytes);
}

// Throws unless a torch tensor can show the view's memory as it lies.
DLX_INLINE void check_importable(const ValidView& view) {
  if (const int32_t axis = find_reversed_axis(view, /*unused_too=*/true); DLX_UNLIKELY(axis >= 0)) {
    fail(ErrorKind::kBuffer, "stride ", view.stride(axis), " on axis ", axis,
         " is negative, which torch cannot hold; pass a copy");
  }
  if (DLX_UNLIKELY(is_misaligned(view))) {
    fail(ErrorKind::kBuffer, "the data is not aligned to the ", element_bits(view.dtype()) / 8,
         " bytes of ", to_string(view.dtype()), ", which crashes torch's kernels; pass a copy");
  }
}

// Those of all its memory. It leaves a copy-on-write storage shared.
DLX_INLINE Addresses addresses_of(c10::StorageImpl& storage) {
  const auto begin = reinterpret_cast<uintptr_t>(storage._mutable_data_ptr_no_checks().get());
  return {begin, begin + storage.nbytes()};
}

}  // namespace libtorch
DLX_END_NAMESPACE
