// Holding a tensor's shape and strides against a typed parameter.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <utility>
#include <vector>

#include "../core/error.h"
#include "../core/overlap.h"
#include "../core/view.h"
#include "../shapes/shape.h"
#include "parameters.h"

DLX_BEGIN_NAMESPACE
namespace detail {

// Where outputs go. Pinned memory counts as the CPU's, and managed memory as its GPU's.
DLX_INLINE DLDevice place_of(const View& view) noexcept {
  const DLDevice device = view.device();
  if (is_host(device.device_type)) return kCpu;
  return device.device_type == kDLCUDAManaged ? DLDevice{kDLCUDA, device.device_id} : device;
}

// It may wrap around for a tensor without elements.
DLX_INLINE int64_t product_of(Extents sizes) noexcept {
  uint64_t product = 1;
  for (const int64_t size : sizes) product *= static_cast<uint64_t>(size);
  return static_cast<int64_t>(product);
}

[[noreturn]] DLX_COLD inline void fail_layout(const View& view, const char* name,
                                              const char* problem) {
  fail(ErrorKind::kBuffer, name, " has shape ", to_string(view.shape()), " and strides ",
       to_string(view.strides()), problem, "; pass a contiguous copy");
}

// Conservative: each axis must step over all that the axes with smaller strides reach.
DLX_NOINLINE inline bool may_overlap(const View& view) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int32_t axis = 0; axis < view.rank(); ++axis) {
    if (view.size(axis) > 1) axes.emplace_back(std::abs(view.stride(axis)), view.size(axis));
  }
  std::sort(axes.begin(), axes.end());
  int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    if (stride <= reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

// The one stride that goes through the first `count` axes of a tensor with elements.
DLX_NOINLINE inline int64_t merged_stride(const View& view, int32_t count, const char* name) {
  int64_t merged = 0;
  int64_t elements = 1;
  for (int32_t axis = count - 1; axis >= 0; --axis) {
    if (view.size(axis) == 1) continue;
    if (elements == 1) merged = view.stride(axis);
    if (view.stride(axis) != merged * elements) {
      fail_layout(view, name, ", so its leading axes cannot count as one");
    }
    elements *= view.size(axis);
  }
  return merged;
}

// True of a tensor that is row-major, and of an empty one only by chance.
DLX_INLINE bool has_row_major_strides(const DLTensor& tensor) noexcept {
  if (tensor.strides == nullptr) return true;
  uint64_t expected = 1;
  for (int32_t axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (static_cast<uint64_t>(tensor.strides[axis]) != expected && tensor.shape[axis] != 1)
      return false;
    expected *= static_cast<uint64_t>(tensor.shape[axis]);
  }
  return true;
}

// Fills `strides` for a tensor that has elements, and is not row-major.
DLX_NOINLINE inline void read_strides(const View& view, const TypedParameter& parameter,
                                      const char* name, int64_t last_size, int64_t* strides) {
  if (parameter.kind == Kind::kInOut && may_overlap(view)) {
    fail_layout(view, name, ", so its elements may overlap, but the kernel writes to it");
  }
  if (parameter.strides == Strides::kContiguous) {
    fail_layout(view, name, ", but must be contiguous");
  }
  const int32_t extra = view.rank() - parameter.rank;
  for (int axis = 0; axis < parameter.rank; ++axis) {
    strides[axis] = axis == 0 && parameter.has_leading_axes() ? merged_stride(view, extra + 1, name)
                                                              : view.stride(extra + axis);
  }
  const int last = parameter.rank - 1;
  if (parameter.strides == Strides::kRows && last >= 0 && last_size != 1 && strides[last] != 1) {
    fail_layout(view, name, ", but its last axis must be contiguous");
  }
}

// `Typed` has the view's dtype.
template <class Typed>
DLX_INLINE Typed match_tensor(const View& view, const char* name, NamedSizes& named) {
  constexpr const TypedParameter& kParameter = Described<Typed>::kValue;
  constexpr int kFirst = kParameter.has_leading_axes() ? 1 : 0;
  const DLTensor& tensor = view.raw();
  const int32_t extra = tensor.ndim - Typed::kRank;
  NamedSizes::check_rank(view.shape(), Typed::kRank - kFirst, kFirst == 1, name);
  int64_t sizes[Typed::kRank + 1] = {};
  int64_t strides[Typed::kRank + 1];
  if constexpr (kFirst == 1) {
    const Extents leading(tensor.shape, static_cast<size_t>(extra) + 1);
    named.match_group(Described<Typed>::kAxes[0], leading, {name, 0});
    sizes[0] = product_of(leading);
  }
  for_each_index<Typed::kRank - kFirst>([&](auto index) DLX_INLINE_LAMBDA {
    constexpr int kAxis = kFirst + index;
    sizes[kAxis] = tensor.shape[extra + kAxis];
    named.match(Described<Typed>::kAxes[kAxis], sizes[kAxis], {name, extra + kAxis});
  });
  // With constant indices and no address taken, both arrays stay in registers. Copying them from
  // memory just after they were written would stall the processor.
  uint64_t stride = 1;
  for_each_index<Typed::kRank>([&](auto index) DLX_INLINE_LAMBDA {
    constexpr int kAxis = Typed::kRank - 1 - index;
    strides[kAxis] = static_cast<int64_t>(stride);
    if (sizes[kAxis] > 1) stride *= static_cast<uint64_t>(sizes[kAxis]);
  });
  if (DLX_UNLIKELY(!has_row_major_strides(tensor)) && view.element_count() != 0) {
    int64_t read[Typed::kRank + 1];
    read_strides(view, kParameter, name, sizes[std::max<int>(Typed::kRank - 1, 0)], read);
    for_each_index<Typed::kRank>([&](auto at) DLX_INLINE_LAMBDA { strides[at] = read[at]; });
  }
  using Element = typename Typed::Element;
  if (DLX_UNLIKELY(tensor.data == nullptr || view.address() % alignof(Element) != 0) &&
      view.element_count() != 0) {
    if (tensor.data == nullptr) {
      fail(ErrorKind::kBuffer, name,
           " has no memory, as a FakeTensor has none; make the kernel an operator");
    }
    fail(ErrorKind::kBuffer, name, " is not aligned to the ", alignof(Element),
         " bytes of its elements; pass a copy");
  }
  return {reinterpret_cast<Element*>(view.address()), sizes, strides};
}

// From a tensor's lowest address to the end of its highest element. Arbitrary for a strided tensor
// without elements.
template <Role kRole, Strides kStrides, class T, auto... kAxes>
DLX_INLINE Addresses byte_range(const TypedTensor<kRole, kStrides, T, kAxes...>& tensor) noexcept {
  const auto first = reinterpret_cast<uintptr_t>(tensor.data());
  if constexpr (kStrides != Strides::kContiguous) {
    Addresses range{first, first + sizeof(T)};
    for_each_index<sizeof...(kAxes)>([&](auto at) DLX_INLINE_LAMBDA {
      constexpr int kAxis = at;
      (tensor.stride(kAxis) < 0 ? range.begin : range.end) +=
          static_cast<uintptr_t>(tensor.stride(kAxis)) * (tensor.size(kAxis) - 1) * sizeof(T);
    });
    return range;
  } else {
    uintptr_t bytes = sizeof(T);
    for_each_index<sizeof...(kAxes)>([&](auto at) DLX_INLINE_LAMBDA {
      constexpr int kAxis = at;
      bytes *= tensor.size(kAxis);
    });
    return {first, first + bytes};
  }
}
template <class Typed>
DLX_INLINE Addresses byte_range(const std::optional<Typed>& tensor) noexcept {
  return tensor ? byte_range(*tensor) : Addresses{};
}

// With a partial overlap, the result would depend on the order in which the kernel works.
DLX_NOINLINE inline void check_overlap(const View& mutated, const char* name, const View& other,
                                       const char* other_name) {
  if (overlap_of(mutated, other) != Overlap::kPartial) return;
  fail(ErrorKind::kBuffer, name, " partly overlaps ", other_name,
       " in memory, but the kernel writes to it; pass a copy of ", other_name);
}

// A kernel may read its inputs after it has begun to write an Out.
DLX_NOINLINE inline void check_apart(const View& output, const char* name, const View& other,
                                     const char* other_name) {
  if (overlap_of(output, other) == Overlap::kNone) return;
  fail(ErrorKind::kBuffer, "the output ", name, " shares memory with ", other_name,
       "; give it a tensor of its own");
}

}  // namespace detail
DLX_END_NAMESPACE
