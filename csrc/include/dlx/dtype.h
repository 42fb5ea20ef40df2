// Element types: from C++ types, compared, sized and named.
#pragma once

#include <complex>
#include <cstdint>
#include <iterator>
#include <string>
#include <type_traits>

#include "abi.h"

DLX_BEGIN_NAMESPACE

// Specialise with a `static constexpr DLDataType value` for types such as a half float.
template <class T, class = void>
struct DTypeOf;

template <class T>
struct DTypeOf<T, std::enable_if_t<std::is_arithmetic_v<T> && !std::is_same_v<T, long double>>> {
  static constexpr DLDataType value{std::is_same_v<T, bool>       ? kDLBool
                                    : std::is_floating_point_v<T> ? kDLFloat
                                    : std::is_signed_v<T>         ? kDLInt
                                                                  : kDLUInt,
                                    sizeof(T) * 8, 1};
};

template <class T>
struct DTypeOf<std::complex<T>> {
  static constexpr DLDataType value{kDLComplex, 2 * DTypeOf<T>::value.bits, 1};
};

template <class T>
inline constexpr DLDataType dtype_of = DTypeOf<std::remove_cv_t<T>>::value;

constexpr bool same(DLDataType left, DLDataType right) noexcept {
  return left.code == right.code && left.bits == right.bits && left.lanes == right.lanes;
}

// Bits from one element to the next. Sub-byte types are packed unless `flags` has kPadded.
constexpr int64_t element_bits(DLDataType dtype, uint64_t flags = 0) noexcept {
  const int64_t lane = dtype.bits < 8 && (flags & kPadded) != 0 ? 8 : dtype.bits;
  return lane * dtype.lanes;
}

DLX_COLD inline std::string to_string(DLDataType dtype) {
  static constexpr const char* kFamilies[] = {"int",    "uint",    "float", "handle",
                                              "bfloat", "complex", "bool"};
  const std::string bits = std::to_string(dtype.bits);
  std::string name = dtype.code < std::size(kFamilies)
                         ? kFamilies[dtype.code] + bits
                         : "code " + std::to_string(dtype.code) + " of " + bits + " bits";
  if (dtype.lanes != 1) name += " x" + std::to_string(dtype.lanes);
  return name;
}

DLX_END_NAMESPACE
