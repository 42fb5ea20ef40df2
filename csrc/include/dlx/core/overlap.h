// Whether two tensors on one device share memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "dtype.h"
#include "layout.h"
#include "view.h"

DLX_BEGIN_NAMESPACE

// A range of memory. Where two do not meet, no tensors in them overlap.
struct Addresses {
  // The first byte, and the one behind the last.
  uintptr_t begin, end;

  // Whether they have a byte in common.
  DLX_INLINE bool meet(Addresses other) const noexcept {
    return begin < other.end && other.begin < end && begin != end && other.begin != other.end;
  }
};

// What two tensors have in common.
enum class Overlap : uint8_t {
  kNone,     // no byte, though their elements may be interleaved
  kSame,     // all bytes, in the same order
  kPartial,  // anything else
};

namespace detail {

// The byte distances that a set of axes can make up: each axis adds 0 to `count` times its step.
// Two tensors share a byte exactly if the axes of both together can make up the distance from the
// first byte of one to the last byte of the other.
class Distances {
 public:
  Distances() noexcept {}  // NOLINT(modernize-use-equals-default): must not zero the array

  // `view` has elements, and has passed validate().
  void add(const View& view, const Footprint& footprint) {
    const int64_t bits = element_bits(view.dtype(), view.flags());
    // Elements that are packed into bytes count as filling all that they span.
    if (bits % 8 != 0 || view.raw().strides == nullptr) {
      slack_ += static_cast<uint64_t>(footprint.bytes_before + footprint.bytes_after - 1);
      return;
    }
    slack_ += static_cast<uint64_t>(bits / 8 - 1);
    for (int32_t axis = 0; axis < view.rank(); ++axis) {
      const int64_t stride = view.raw().strides[axis];
      if (view.shape()[axis] == 1 || stride == 0) continue;
      axes_[size_++] = {static_cast<uint64_t>((stride < 0 ? -stride : stride) * (bits / 8)),
                        static_cast<uint64_t>(view.shape()[axis] - 1), 0, 0};
    }
  }

  // Also true where the search gives up, which takes strides that no slicing of one array gives.
  bool include(uint64_t distance) {
    std::sort(axes_, axes_ + size_, [](const Axis& a, const Axis& b) { return a.step < b.step; });
    int kept = 0;
    for (int at = 0; at < size_; ++at) {
      const Axis next = axes_[at];
      Axis* const last = kept == 0 ? nullptr : &axes_[kept - 1];
      // An axis that leaves no gap in a finer one only lengthens that.
      if (last == nullptr && next.step <= slack_ + 1) {
        slack_ += next.step * next.count;
      } else if (last != nullptr && next.step % last->step == 0 &&
                 next.step / last->step <= last->count + 1) {
        last->count += next.step / last->step * next.count;
      } else {
        axes_[kept++] = {next.step, next.count,
                         last == nullptr ? slack_ : last->finer_reach + last->step * last->count,
                         last == nullptr ? next.step : std::gcd(last->divisor, next.step)};
      }
    }
    return search(kept - 1, distance);
  }

 private:
  struct Axis {
    uint64_t step;
    uint64_t count;
    uint64_t finer_reach;  // the most that the finer axes and the slack add
    uint64_t divisor;      // of this step and all finer ones
  };

  bool search(int at, uint64_t distance) {
    if (at < 0) return distance <= slack_;
    if (--tries_left_ < 0) return true;
    const Axis& axis = axes_[at];
    if (distance % axis.divisor > slack_) return false;
    const uint64_t most = std::min<uint64_t>(axis.count, distance / axis.step);
    uint64_t times =
        distance > axis.finer_reach ? (distance - axis.finer_reach - 1) / axis.step + 1 : 0;
    for (; times <= most; ++times) {
      if (search(at - 1, distance - times * axis.step)) return true;
    }
    return false;
  }

  // An element count that fits int64_t leaves a tensor fewer than 64 axes longer than 1.
  Axis axes_[128];
  int size_ = 0;
  uint64_t slack_ = 0;  // every distance up to this can be made up without an axis
  int64_t tries_left_ = int64_t{1} << 24;
};

// For views that start at one address, and have elements.
inline bool have_same_order(const View& left, const View& right) {
  if (left.is_contiguous() && right.is_contiguous()) {
    return left.byte_count() == right.byte_count();
  }
  if (element_bits(left.dtype(), left.flags()) != element_bits(right.dtype(), right.flags())) {
    return false;
  }
  for (int32_t a = 0, b = 0;; ++a, ++b) {
    while (a < left.rank() && left.size(a) == 1) ++a;
    while (b < right.rank() && right.size(b) == 1) ++b;
    if (a == left.rank() || b == right.rank()) return a == left.rank() && b == right.rank();
    if (left.size(a) != right.size(b) || left.stride(a) != right.stride(b)) return false;
  }
}

}  // namespace detail

// Exact for any strides, so the columns of one matrix do not overlap. Reads no data.
DLX_NOINLINE inline Overlap overlap_of(const View& left, const View& right) {
  const Footprint a = validate(left.raw(), left.flags());
  const Footprint b = validate(right.raw(), right.flags());
  if (a.elements == 0 || b.elements == 0) return Overlap::kNone;
  if (left.address() == right.address()) {
    return detail::have_same_order(left, right) ? Overlap::kSame : Overlap::kPartial;
  }
  const uintptr_t first = left.address() - a.bytes_before;
  const uintptr_t last = right.address() + b.bytes_after - 1;
  if (last < first) return Overlap::kNone;
  detail::Distances distances;
  distances.add(left, a);
  distances.add(right, b);
  return distances.include(last - first) ? Overlap::kPartial : Overlap::kNone;
}

DLX_END_NAMESPACE
