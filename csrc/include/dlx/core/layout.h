// The validator: checked arithmetic on shapes and strides that nobody has vouched for.
#pragma once

#include <cstdint>

#include "abi.h"
#include "dtype.h"
#include "error.h"

DLX_BEGIN_NAMESPACE

// A higher rank is refused before the shape is read.
inline constexpr int32_t kMaxRank = 1024;

// The memory that a tensor touches, in bytes around its first element.
struct Footprint {
  int64_t elements = 0;
  int64_t bytes_before = 0;  // reached through negative strides
  int64_t bytes_after = 0;   // the first element included
};

namespace detail {

inline constexpr int64_t kLargest = INT64_MAX;

// Both take operands that are not negative, and tell whether the result fits.
DLX_INLINE bool multiply(int64_t left, int64_t right, int64_t& result) noexcept {
#ifdef __GNUC__
  return !__builtin_mul_overflow(left, right, &result);
#else
  if (right != 0 && left > kLargest / right) return false;
  result = left * right;
  return true;
#endif
}

DLX_INLINE bool add(int64_t left, int64_t right, int64_t& result) noexcept {
  result = static_cast<int64_t>(static_cast<uint64_t>(left) + static_cast<uint64_t>(right));
  return result >= 0;
}

DLX_INLINE void check_rank(int64_t rank) {
  if (DLX_UNLIKELY(static_cast<uint64_t>(rank) > kMaxRank)) {
    fail(ErrorKind::kBuffer, "ndim is ", rank, "; it must be from 0 to ", kMaxRank);
  }
}

// After this, `shape[0..ndim)` may be read.
DLX_INLINE void check_header(const DLTensor& tensor) {
  check_rank(tensor.ndim);
  if (DLX_UNLIKELY(tensor.shape == nullptr && tensor.ndim > 0)) {
    fail(ErrorKind::kBuffer, "shape is NULL with ndim ", tensor.ndim, "; give one size per axis");
  }
}

// The sizes other than 0 must multiply without overflow, so row-major strides always fit.
DLX_INLINE int64_t count_elements(const DLTensor& tensor) {
  check_header(tensor);
  int64_t product = 1;
  bool empty = false;
  for (int32_t axis = 0; axis < tensor.ndim; ++axis) {
    const int64_t size = tensor.shape[axis];
    if (DLX_UNLIKELY(size <= 0)) {
      if (size < 0) {
        fail(ErrorKind::kBuffer, "size ", size, " on axis ", axis, " is negative; use 0 or more");
      }
      empty = true;
    } else if (DLX_UNLIKELY(!multiply(product, size, product))) {
      fail(ErrorKind::kBuffer, "size ", size, " on axis ", axis,
           " overflows the element count; use a smaller shape");
    }
  }
  return empty ? 0 : product;
}

DLX_INLINE int64_t count_bytes(int64_t elements, DLDataType dtype, uint64_t flags) {
  const int64_t bits = element_bits(dtype, flags);
  if (DLX_UNLIKELY(dtype.bits == 0 || dtype.lanes == 0)) {
    fail(ErrorKind::kBuffer, "dtype ", to_string(dtype), " has no size; give it bits and lanes");
  }
  // Eight elements always fill whole bytes.
  int64_t bytes = 0;
  if (DLX_UNLIKELY(!multiply(elements >> 3, bits, bytes) ||
                   !add(bytes, ((elements & 7) * bits + 7) >> 3, bytes))) {
    fail(ErrorKind::kBuffer, elements, " elements of ", to_string(dtype),
         " overflow the byte count; use a smaller shape or strides");
  }
  return bytes;
}

// Wraps around for a shape that count_elements() refuses.
DLX_INLINE void fill_row_major(const int64_t* shape, int32_t rank, int64_t* strides) noexcept {
  uint64_t stride = 1;
  for (int32_t axis = rank - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<int64_t>(stride);
    if (shape[axis] > 1) stride *= static_cast<uint64_t>(shape[axis]);
  }
}

[[noreturn]] DLX_COLD inline void fail_null_data(int64_t elements) {
  fail(ErrorKind::kBuffer, "data is NULL with ", elements,
       " elements; pass a tensor that has memory");
}

}  // namespace detail

// How many elements the strides reach on either side of the first.
struct Reach {
  int64_t before = 0;
  int64_t after = 1;
};

// Needs sizes of 1 or more. Throws where the count overflows.
DLX_INLINE Reach measure_reach(const int64_t* shape, const int64_t* strides, int32_t rank) {
  Reach reach;
  for (int32_t axis = 0; axis < rank; ++axis) {
    const int64_t stride = strides[axis];
    const int64_t last = shape[axis] - 1;
    int64_t step = 0;
    const bool fits =
        DLX_UNLIKELY(stride < 0)
            ? stride >= -detail::kLargest && detail::multiply(last, -stride, step) &&
                  detail::add(reach.before, step, reach.before)
            : detail::multiply(last, stride, step) && detail::add(reach.after, step, reach.after);
    if (DLX_UNLIKELY(!fits)) {
      fail(ErrorKind::kBuffer, "stride ", stride, " on axis ", axis,
           " overflows the address range; strides count elements, not bytes");
    }
  }
  return reach;
}

// Checks that every element has an address that can be computed. Reads no data.
DLX_INLINE Footprint validate(const DLTensor& tensor, uint64_t flags = 0) {
  Footprint footprint;
  footprint.elements = detail::count_elements(tensor);
  Reach reach{0, footprint.elements};
  if (footprint.elements != 0) {
    if (DLX_UNLIKELY(tensor.data == nullptr)) detail::fail_null_data(footprint.elements);
    if (tensor.strides != nullptr) {
      reach = measure_reach(tensor.shape, tensor.strides, tensor.ndim);
    }
  }
  footprint.bytes_after = detail::count_bytes(reach.after, tensor.dtype, flags);
  if (DLX_UNLIKELY(reach.before != 0)) {
    footprint.bytes_before = detail::count_bytes(reach.before, tensor.dtype, flags);
  }

  const auto base = reinterpret_cast<uintptr_t>(tensor.data);
  const auto before = static_cast<uint64_t>(footprint.bytes_before);
  const auto after = static_cast<uint64_t>(footprint.bytes_after);
  const uint64_t room = detail::kLargest - after;
  if (DLX_UNLIKELY(tensor.byte_offset > room || before > room ||
                   tensor.byte_offset + after > UINTPTR_MAX - base ||
                   before > base + tensor.byte_offset)) {
    fail(ErrorKind::kBuffer, "byte_offset ", tensor.byte_offset, " with ", before + after,
         " bytes of data overflows the address range; check the offset and the strides");
  }
  return footprint;
}

DLX_END_NAMESPACE
