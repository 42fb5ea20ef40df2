// CPU tensors with memory of their own, for where no framework allocates.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <utility>

#include "abi.h"
#include "builder.h"
#include "device.h"
#include "error.h"
#include "layout.h"
#include "tensor.h"
#include "view.h"

DLX_BEGIN_NAMESPACE

namespace detail {

// JAX copies an import that is aligned to less.
inline constexpr std::align_val_t kHostAlignment{64};

struct FreeHostMemory {
  void operator()(void* memory) const noexcept { ::operator delete(memory, kHostAlignment); }
};

// Packs the elements from `axis` inwards at `out`, and returns the end of what it wrote.
inline char* gather(const View& view, int32_t axis, const char* in, char* out, int64_t item) {
  if (axis == view.rank()) return static_cast<char*>(std::memcpy(out, in, item)) + item;
  for (int64_t index = 0; index < view.shape()[axis]; ++index) {
    out = gather(view, axis + 1, in + index * view.strides()[axis] * item, out, item);
  }
  return out;
}

}  // namespace detail

// Uninitialised and contiguous. Uses the prototype's dtype, ndim, shape and device.
inline Tensor allocate_host(const DLTensor& prototype, uint64_t flags = 0) {
  if (prototype.device.device_type != kDLCPU) {
    fail(ErrorKind::kValue, "cannot allocate on ", to_string(prototype.device),
         " without a framework's allocator; ask for cpu");
  }
  const View wanted(prototype, flags);
  const auto bytes = static_cast<size_t>(wanted.byte_count());
  std::unique_ptr<void, detail::FreeHostMemory> memory(
      bytes == 0 ? nullptr : ::operator new(bytes, detail::kHostAlignment));
  Builder builder(std::move(memory), wanted.rank());
  builder.data(builder.owner().get()).dtype(wanted.dtype()).flags(flags).shape(wanted.shape());
  return builder.build_unchecked();
}

// A contiguous, writable copy of a host tensor, flagged kCopied.
inline Tensor copy_host(const View& source) {
  validate(source.raw(), source.flags());
  const int64_t bits = element_bits(source.dtype(), source.flags());
  const bool contiguous = source.is_contiguous();
  if (!is_host(source.device().device_type) || (!contiguous && bits % 8 != 0)) {
    fail(ErrorKind::kBuffer, "cannot copy ", to_string(source.dtype()), " on ",
         to_string(source.device()), " here; copy it in its own framework");
  }
  DLTensor prototype = source.raw();
  prototype.device = kCpu;
  Tensor copy = allocate_host(prototype, kCopied | (source.flags() & kPadded));
  auto* out = static_cast<char*>(copy.view().data<void>());
  const auto* in = static_cast<const char*>(source.data<const void>());
  if (out == nullptr) return copy;
  if (contiguous) {
    std::memcpy(out, in, static_cast<size_t>(source.byte_count()));
  } else {
    detail::gather(source, 0, in, out, bits / 8);
  }
  return copy;
}

DLX_END_NAMESPACE
