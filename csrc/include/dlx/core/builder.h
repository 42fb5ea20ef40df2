// Makes a managed tensor from any movable owner, in one allocation.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <type_traits>
#include <utility>

#include "abi.h"
#include "block.h"
#include "device.h"
#include "dtype.h"
#include "error.h"
#include "layout.h"
#include "tensor.h"
#include "view.h"

DLX_BEGIN_NAMESPACE

// The owner is destroyed exactly once: by the tensor's deleter, on whichever thread calls that,
// or by a Builder that is abandoned or fails. The device is the CPU unless set.
template <class Owner, class Memory = HeapMemory>
class Builder {
 public:
  // Moves the owner to its final address.
  template <class Integer>
  DLX_INLINE Builder(Owner owner, Integer rank) {
    detail::check_rank(static_cast<int64_t>(rank));
    block_ = Block::template create<Memory>(std::move(owner), static_cast<size_t>(rank));
    tensor() = DLTensor{nullptr, kCpu, static_cast<int32_t>(rank), {0, 0, 0}, nullptr, nullptr, 0};
  }
  Builder(Builder&& other) noexcept : block_(std::exchange(other.block_, nullptr)) {}
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  Builder& operator=(Builder&&) = delete;
  DLX_INLINE ~Builder() {
    if (block_ != nullptr) block_->template destroy<Memory>();
  }

  // The owner in place: pointers into it stay valid for the tensor's life.
  Owner& owner() { return block().owner; }

  // A typed pointer also sets the dtype, and a const one the read-only flag.
  template <class T>
  DLX_INLINE Builder& data(T* data) {
    tensor().data = const_cast<std::remove_const_t<T>*>(data);
    if constexpr (!std::is_void_v<T>) dtype(dtype_of<T>);
    return flags(std::is_const_v<T> ? kReadOnly : 0);
  }
  DLX_INLINE Builder& dtype(DLDataType dtype) { return set(tensor().dtype, dtype); }
  DLX_INLINE Builder& device(DLDevice device) { return set(tensor().device, device); }
  DLX_INLINE Builder& byte_offset(uint64_t bytes) { return set(tensor().byte_offset, bytes); }
  // Adds to the flags already set.
  DLX_INLINE Builder& flags(uint64_t flags) {
    block().versioned.flags |= flags;
    return *this;
  }

  // Copied from any range of integers. Strides count elements, and are row-major unless set.
  template <class Range = std::initializer_list<int64_t>>
  DLX_INLINE Builder& shape(const Range& sizes) {
    return set(tensor().shape, copy("shape", sizes, block().extents()));
  }
  template <class Range = std::initializer_list<int64_t>>
  DLX_INLINE Builder& strides(const Range& strides) {
    return set(tensor().strides, copy("strides", strides, own_strides()));
  }

  // Not copied: contiguous int64_t values that outlive the tensor, such as a part of owner().
  template <class Range>
  Builder& borrowed_shape(const Range& sizes) {
    return set(tensor().shape, borrow("shape", sizes));
  }
  template <class Range>
  Builder& borrowed_strides(const Range& strides) {
    return set(tensor().strides, borrow("strides", strides));
  }

  // Everything as in `view`, with copies of its shape and strides.
  Builder& like(const View& view) {
    check_length("shape", view.rank());
    const auto earlier_strides = tensor().strides;
    tensor() = view.raw();
    if (view.raw().strides != nullptr) {
      block().copy_extents();
    } else {
      shape(view.shape());
      tensor().strides = earlier_strides;
    }
    return flags(view.flags() & ~kCopied);
  }

  // Follow with release() or release_legacy() for a raw pointer.
  Tensor build(Format format = Format::kVersioned) {
    validate(tensor(), block().versioned.flags);
    return build_unchecked(format);
  }

  // Skips validate(). The shape must have been set.
  DLX_INLINE Tensor build_unchecked(Format format = Format::kVersioned) {
    block().complete_strides();
    if (format == Format::kVersioned) {
      return Tensor::adopt(&std::exchange(block_, nullptr)->versioned);
    }
    detail::check_legacy_flags(block_->versioned.flags);
    return Tensor::adopt(std::exchange(block_, nullptr)->template become_legacy<Memory>());
  }

 private:
  using Block = dlx::Block<Owner>;

  DLX_INLINE Block& block() {
    if (DLX_UNLIKELY(block_ == nullptr)) {
      fail(ErrorKind::kValue, "the dlx::Builder has been used; make one for each tensor");
    }
    return *block_;
  }
  DLX_INLINE DLTensor& tensor() { return block().versioned.dl_tensor; }
  DLX_INLINE int64_t* own_strides() { return block().extents() + tensor().ndim; }

  template <class Field, class Value>
  DLX_INLINE Builder& set(Field& field, Value value) noexcept {
    field = value;
    return *this;
  }

  DLX_INLINE void check_length(const char* what, int64_t length) {
    if (DLX_UNLIKELY(length != tensor().ndim)) {
      fail(ErrorKind::kValue, what, " has ", length, " values for rank ", tensor().ndim,
           "; give one per axis");
    }
  }

  template <class Range>
  DLX_INLINE int64_t* copy(const char* what, const Range& values, int64_t* out) {
    check_length(what, std::distance(std::begin(values), std::end(values)));
    size_t axis = 0;
    for (auto at = std::begin(values); at != std::end(values); ++at) {
      const auto value = *at;
      using Value = std::remove_const_t<decltype(value)>;
      static_assert(std::is_integral_v<Value> && sizeof(Value) <= sizeof(int64_t));
      if constexpr (std::is_unsigned_v<Value> && sizeof(Value) == sizeof(int64_t)) {
        if (value > static_cast<uint64_t>(detail::kLargest)) {
          fail(ErrorKind::kValue, what, " value ", value, " on axis ", axis,
               " overflows int64; use a smaller one");
        }
      }
      out[axis++] = static_cast<int64_t>(value);
    }
    return out;
  }

  template <class Range>
  int64_t* borrow(const char* what, const Range& values) {
    check_length(what, static_cast<int64_t>(std::size(values)));
    const int64_t* first = std::data(values);
    return const_cast<int64_t*>(first);
  }

  Block* block_ = nullptr;
};

DLX_END_NAMESPACE
