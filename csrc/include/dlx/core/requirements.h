// What a consumer demands of a tensor.
#pragma once

#include <cstddef>
#include <cstdint>

#include "abi.h"
#include "device.h"
#include "dtype.h"
#include "error.h"
#include "view.h"

DLX_BEGIN_NAMESPACE

// Each setter returns a stricter copy, so a chain can be a constant.
class Requirements {
  // First, because clang evaluates only what it has seen defined.
  template <class Field>
  constexpr Requirements with(Field Requirements::* field, Field value) const {
    Requirements stricter = *this;
    stricter.*field = value;
    return stricter;
  }

 public:
  template <class T>
  [[nodiscard]] constexpr Requirements dtype() const {
    return dtype(dtype_of<T>);
  }
  [[nodiscard]] constexpr Requirements dtype(DLDataType dtype) const {
    return with(&Requirements::dtype_, dtype);
  }
  [[nodiscard]] constexpr Requirements rank(int32_t rank) const {
    return with(&Requirements::rank_, rank);
  }
  // Any device of the type unless `id` is given. Pinned memory counts as kDLCPU.
  [[nodiscard]] constexpr Requirements device(DLDeviceType type, int32_t id = kAny) const {
    return with(&Requirements::device_, DLDevice{type, id});
  }
  [[nodiscard]] constexpr Requirements contiguous(bool required = true) const {
    return with(&Requirements::contiguous_, required);
  }
  [[nodiscard]] constexpr Requirements aligned(size_t bytes) const {
    return with(&Requirements::alignment_, bytes);
  }
  [[nodiscard]] constexpr Requirements writable(bool required = true) const {
    return with(&Requirements::writable_, required);
  }

  constexpr bool needs_writable() const noexcept { return writable_; }

  // Throws an Error that says what was expected and what came.
  DLX_INLINE void check(const View& view) const {
    if (DLX_UNLIKELY(dtype_.bits != 0 && !same(view.dtype(), dtype_))) {
      fail(ErrorKind::kType, "expected dtype ", to_string(dtype_), ", got ",
           to_string(view.dtype()), "; convert the tensor");
    }
    if (DLX_UNLIKELY(rank_ != kAny && view.rank() != rank_)) {
      fail(ErrorKind::kValue, "expected rank ", rank_, ", got ", view.rank(),
           "; reshape the tensor");
    }
    if (DLX_UNLIKELY(!accepts(view.device()))) {
      fail(ErrorKind::kValue, "expected device ",
           device_.device_id == kAny ? to_string(device_.device_type) : to_string(device_),
           ", got ", to_string(view.device()), "; move the tensor");
    }
    if (DLX_UNLIKELY(contiguous_ && !view.is_contiguous())) {
      fail(ErrorKind::kBuffer, "expected a contiguous tensor, got shape ", to_string(view.shape()),
           " with strides ", to_string(view.strides()), "; pass a contiguous copy");
    }
    if (DLX_UNLIKELY(!view.is_aligned(alignment_))) {
      fail(ErrorKind::kBuffer, "expected data aligned to ", alignment_, " bytes, got data ",
           view.address() % alignment_, " bytes past that; pass an aligned copy");
    }
    if (DLX_UNLIKELY(writable_ && view.is_read_only())) {
      fail(ErrorKind::kBuffer, "expected a writable tensor, got a read-only one; pass a copy");
    }
  }

 private:
  static constexpr int32_t kAny = -1;

  constexpr bool accepts(DLDevice device) const noexcept {
    if (device_.device_type == DLDeviceType{}) return true;
    if (device_.device_type == kDLCPU) return is_host(device.device_type);
    return device.device_type == device_.device_type &&
           (device_.device_id == kAny || device.device_id == device_.device_id);
  }

  DLDataType dtype_{0, 0, 0};
  int32_t rank_ = kAny;
  DLDevice device_{DLDeviceType{}, kAny};
  size_t alignment_ = 0;
  bool contiguous_ = false;
  bool writable_ = false;
};

DLX_END_NAMESPACE
