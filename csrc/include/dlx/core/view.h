// A tensor's description, without ownership.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

#include "abi.h"
#include "device.h"
#include "dtype.h"
#include "error.h"
#include "layout.h"

DLX_BEGIN_NAMESPACE

namespace detail {

// A base of what is valid only until the end of the statement that made it; see temporary.h.
struct DiesWithStatement {};

// Not true of an lvalue, whose T is a reference.
template <class T, class Kept>
using IfTemporary =
    std::enable_if_t<std::is_base_of_v<DiesWithStatement, T> && std::is_base_of_v<Kept, T>>;

}  // namespace detail

#ifdef DLX_NO_DANGLING_WARNINGS
#define DLX_DANGLES
#else
#define DLX_DANGLES \
  [[deprecated(     \
      "this outlives the temporary that owns it; keep the Tensor or Borrow in a variable")]]
#endif

// A borrowed run of sizes or strides.
class Extents {
 public:
  constexpr Extents(const int64_t* values, size_t size) noexcept : values_(values), size_(size) {}
  template <class T, class = detail::IfTemporary<T, Extents>>
  DLX_DANGLES constexpr Extents(T&& temporary) noexcept
      : Extents(static_cast<const Extents&>(temporary)) {}

  constexpr const int64_t* data() const noexcept { return values_; }
  constexpr size_t size() const noexcept { return size_; }
  constexpr const int64_t* begin() const noexcept { return values_; }
  constexpr const int64_t* end() const noexcept { return values_ + size_; }
  constexpr int64_t operator[](size_t axis) const noexcept { return values_[axis]; }

 private:
  const int64_t* values_;
  size_t size_;
};

// Such as "(2, 3)".
DLX_COLD inline std::string to_string(const Extents& values) {
  std::string text;
  for (const int64_t value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "(" + text + ")";
}

// Valid while the owner of the data, shape and strides lives.
class View {
 public:
  explicit View(const DLTensor& tensor, uint64_t flags = 0) : tensor_(tensor), flags_(flags) {
    detail::check_header(tensor_);
  }
  template <class T, class = detail::IfTemporary<T, View>>
  DLX_DANGLES View(T&& temporary) noexcept : View(static_cast<const View&>(temporary)) {}
  template <class T, class = detail::IfTemporary<T, View>>
  DLX_DANGLES View& operator=(T&& temporary) noexcept {
    *this = static_cast<const View&>(temporary);
    return *this;
  }

  const DLTensor& raw() const noexcept { return tensor_; }
  int32_t rank() const noexcept { return tensor_.ndim; }
  DLDataType dtype() const noexcept { return tensor_.dtype; }
  DLDevice device() const noexcept { return tensor_.device; }
  uint64_t flags() const noexcept { return flags_; }
  bool is_read_only() const noexcept { return (flags_ & kReadOnly) != 0; }

  Extents shape() const noexcept { return {tensor_.shape, static_cast<size_t>(rank())}; }

  // Empty where the producer gave none, which means row-major. stride() serves either way.
  Extents strides() const noexcept {
    return {tensor_.strides, tensor_.strides == nullptr ? 0 : static_cast<size_t>(rank())};
  }

  int64_t size(int32_t axis) const { return tensor_.shape[checked(axis)]; }

  // In elements.
  int64_t stride(int32_t axis) const {
    checked(axis);
    if (tensor_.strides != nullptr) return tensor_.strides[axis];
    element_count();
    int64_t stride = 1;
    while (++axis < rank()) stride *= tensor_.shape[axis] > 1 ? tensor_.shape[axis] : 1;
    return stride;
  }

  int64_t element_count() const { return detail::count_elements(tensor_); }

  // The size of a contiguous copy.
  int64_t byte_count() const { return detail::count_bytes(element_count(), dtype(), flags_); }

  // Row-major without gaps. The stride of a size-1 axis or of an empty tensor does not matter.
  bool is_contiguous() const {
    if (element_count() == 0 || tensor_.strides == nullptr) return true;
    int64_t expected = 1;
    for (int32_t axis = rank() - 1; axis >= 0; --axis) {
      if (tensor_.shape[axis] != 1 && tensor_.strides[axis] != expected) return false;
      expected *= tensor_.shape[axis];
    }
    return true;
  }

  // Where the first element lies: data plus byte_offset.
  uintptr_t address() const noexcept {
    return reinterpret_cast<uintptr_t>(tensor_.data) + tensor_.byte_offset;
  }

  // Whether the first element lies on a multiple of `bytes`. Holds for 0 and for no elements.
  bool is_aligned(size_t bytes) const {
    const uintptr_t start = has_opaque_data(device().device_type) ? tensor_.byte_offset : address();
    return bytes == 0 || start % bytes == 0 || element_count() == 0;
  }

  // The first element. `T` must match the dtype or be void, and be const for read-only memory.
  template <class T>
  T* data() const {
    if constexpr (!std::is_void_v<T>) {
      if (DLX_UNLIKELY(!same(dtype(), dtype_of<T>))) {
        fail(ErrorKind::kType, "expected dtype ", to_string(dtype_of<T>), ", got ",
             to_string(dtype()), "; convert the tensor");
      }
      if (DLX_UNLIKELY(!is_aligned(alignof(T)))) {
        fail(ErrorKind::kBuffer, "the data is not aligned to its dtype's ", alignof(T),
             " bytes; pass a copy");
      }
    }
    if (DLX_UNLIKELY(!std::is_const_v<T> && is_read_only())) {
      fail(ErrorKind::kBuffer,
           "the tensor is read-only; read it as const, or require writable() when borrowing");
    }
    if (DLX_UNLIKELY(tensor_.data == nullptr)) {
      if (const int64_t elements = element_count()) detail::fail_null_data(elements);
      return nullptr;
    }
    if (DLX_UNLIKELY(tensor_.byte_offset != 0 && has_opaque_data(device().device_type))) {
      fail(ErrorKind::kBuffer, "data on ", to_string(device()),
           " is a handle, not an address; use raw().data and raw().byte_offset");
    }
    return reinterpret_cast<T*>(address());
  }

 protected:
  // For a subclass that lets a producer fill the description in place.
  View() noexcept {}  // NOLINT(modernize-use-equals-default): must not zero the description

  DLTensor tensor_;
  uint64_t flags_ = 0;

 private:
  int32_t checked(int32_t axis) const {
    if (DLX_UNLIKELY(axis < 0 || axis >= rank())) {
      fail(ErrorKind::kValue, "axis ", axis, " is out of range for a tensor of rank ", rank());
    }
    return axis;
  }
};

// A view that has passed validate().
class ValidView : public View {
 public:
  DLX_INLINE explicit ValidView(const DLTensor& tensor, uint64_t flags = 0)
      : View(tensor, flags), footprint_(validate(tensor, flags)) {}
  template <class T, class = detail::IfTemporary<T, ValidView>>
  DLX_DANGLES ValidView(T&& temporary) noexcept
      : ValidView(static_cast<const ValidView&>(temporary)) {}

  const Footprint& footprint() const noexcept { return footprint_; }

 private:
  Footprint footprint_;
};

DLX_END_NAMESPACE
