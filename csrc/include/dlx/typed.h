// The parameter types of a typed kernel, which <dlx/nanobind.h> or <dlx/tvm_ffi.h> binds. They need
// no Python, and may be passed by value to a CUDA kernel.
//
// After the element type comes one entry for each axis:
//   'd'          a named size, which must be the same wherever it stands
//   Fixed<3>     exactly that size
//   "d//2"_axis  letters and numbers with + - * // and brackets
//   '_'          any size
//   '*'          only first: any leading axes, the same in each argument. They count as one axis.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "core/abi.h"
#include "core/dtype.h"
#include "shapes/shape_text.h"

DLX_BEGIN_NAMESPACE

// What a kernel does with a tensor.
enum class Role : uint8_t { kIn, kInOut, kOut, kScratch };

// The strides that it accepts. With kRows, only the last axis must be contiguous.
enum class Strides : uint8_t { kContiguous, kRows, kAny };

// Valid until the kernel returns. Spell it through one of the aliases below.
template <Role kRole, Strides kStrides, class T, auto... kAxes>
class TypedTensor {
  static_assert((true && ... && detail::kIsAxisType<decltype(kAxes)>),
                "an axis cannot be a plain int, since C++ reads 'd' / 2 as 50; write Fixed<3> for "
                "a fixed size, and \"d//2\"_axis for half of d");

 public:
  using Element = std::conditional_t<kRole == Role::kIn, const T, T>;
  static constexpr int kRank = sizeof...(kAxes);

  TypedTensor() = default;
  DLX_INLINE TypedTensor(Element* data, const int64_t* sizes, const int64_t* strides) noexcept
      : TypedTensor(data, sizes, strides, std::make_index_sequence<kRank>()) {}

  // The first element. It may be NULL where there are none.
  DLX_HOST_DEVICE Element* data() const noexcept { return data_; }

  DLX_HOST_DEVICE int64_t size(int axis) const noexcept { return sizes_[axis]; }
  int64_t size(char name) const = delete;  // give the axis's number

  // In elements.
  DLX_HOST_DEVICE int64_t stride(int axis) const noexcept {
    return kStrides != Strides::kAny && axis == kRank - 1 ? 1 : strides_[axis];
  }

  DLX_HOST_DEVICE int64_t element_count() const noexcept {
    int64_t count = 1;
    for (int axis = 0; axis != kRank; ++axis) count *= sizes_[axis];
    return count;
  }

  // The indices are not checked.
  template <class... Index>
  DLX_HOST_DEVICE Element& operator()(Index... index) const noexcept {
    static_assert(sizeof...(Index) == kRank, "give one index for each axis; '*' counts as one");
    int64_t offset = 0;
    [[maybe_unused]] int axis = 0;
    ((offset += static_cast<int64_t>(index) * stride(axis++)), ...);
    return data_[offset];
  }

 private:
  template <size_t... kAt>
  DLX_INLINE TypedTensor(Element* data, [[maybe_unused]] const int64_t* sizes,
                         [[maybe_unused]] const int64_t* strides,
                         std::index_sequence<kAt...> /*all*/) noexcept
      : data_(data), sizes_{sizes[kAt]...}, strides_{strides[kAt]...} {}

  Element* data_;
  int64_t sizes_[kRank == 0 ? 1 : kRank];
  int64_t strides_[kRank == 0 ? 1 : kRank];
};

// A contiguous argument that the kernel reads. In std::optional, it may be None.
template <class T, auto... kAxes>
using In = TypedTensor<Role::kIn, Strides::kContiguous, T, kAxes...>;

// A contiguous argument that the kernel may write to. In std::optional, it may be None.
template <class T, auto... kAxes>
using InOut = TypedTensor<Role::kInOut, Strides::kContiguous, T, kAxes...>;

// A result. It is allocated, contiguous and uninitialised, and the caller does not pass it.
template <class T, auto... kAxes>
using Out = TypedTensor<Role::kOut, Strides::kContiguous, T, kAxes...>;

// As Out, but it is not returned. Its memory goes back to the allocator when the kernel returns,
// so on a GPU use it only on the caller's stream.
template <class T, auto... kAxes>
using Scratch = TypedTensor<Role::kScratch, Strides::kContiguous, T, kAxes...>;

// As In, with any strides. With '*', one stride must reach all the leading elements.
template <class T, auto... kAxes>
using StridedIn = TypedTensor<Role::kIn, Strides::kAny, T, kAxes...>;
// As StridedIn, for an argument that the kernel may write to. Its elements may not overlap.
template <class T, auto... kAxes>
using StridedInOut = TypedTensor<Role::kInOut, Strides::kAny, T, kAxes...>;

// As StridedIn, but the last axis must be contiguous, as in a slice of a wider tensor.
template <class T, auto... kAxes>
using RowsIn = TypedTensor<Role::kIn, Strides::kRows, T, kAxes...>;
// The same for StridedInOut.
template <class T, auto... kAxes>
using RowsInOut = TypedTensor<Role::kInOut, Strides::kRows, T, kAxes...>;

// An int argument that gives a named size, such as the k of a top-k.
template <char kName>
struct Size {
  int64_t value;
  DLX_HOST_DEVICE operator int64_t() const noexcept { return value; }
};

// A kernel takes only CPU tensors, unless its last parameter is this or OnGpu.
struct OnAnyDevice {
  DLDevice device;  // of all its tensors. It need not be the current one
  void* stream;     // the caller's current stream there; NULL on the CPU
};
// The same for a kernel that takes only CUDA or ROCm tensors.
struct OnGpu : OnAnyDevice {};

DLX_END_NAMESPACE
