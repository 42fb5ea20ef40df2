// Element types: from C++ types, compared, sized and named.
#pragma once

#include <complex>
#include <cstdint>
#include <string>
#include <type_traits>

#include "abi.h"
#include "half.h"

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

// An 8-bit float. It has no arithmetic: cast its pointer to your own type.
template <uint8_t kCode, class Bits>
struct Encoded {
  Bits bits;
};
using Float8E4M3FN = Encoded<10, uint8_t>;    // float8_e4m3fn
using Float8E4M3FNUZ = Encoded<11, uint8_t>;  // float8_e4m3fnuz
using Float8E5M2 = Encoded<12, uint8_t>;      // float8_e5m2
using Float8E5M2FNUZ = Encoded<13, uint8_t>;  // float8_e5m2fnuz
using Float8E8M0FNU = Encoded<14, uint8_t>;   // float8_e8m0fnu

template <uint8_t kCode, class Bits>
struct DTypeOf<Encoded<kCode, Bits>> {
  static constexpr DLDataType value{kCode, sizeof(Bits) * 8, 1};
};

template <uint8_t kCode>
struct DTypeOf<Float16<kCode>> {
  static constexpr DLDataType value{kCode, 16, 1};
};

// The dtype of a C++ type.
template <class T>
inline constexpr DLDataType dtype_of = DTypeOf<std::remove_cv_t<T>>::value;

// Equality, which DLPack's structs lack.
constexpr bool same(DLDataType left, DLDataType right) noexcept {
  return left.code == right.code && left.bits == right.bits && left.lanes == right.lanes;
}

// Bits from one element to the next. Sub-byte types are packed unless `flags` has kPadded.
constexpr int64_t element_bits(DLDataType dtype, uint64_t flags = 0) noexcept {
  const int64_t lane = dtype.bits < 8 && (flags & kPadded) != 0 ? 8 : dtype.bits;
  return lane * dtype.lanes;
}

namespace detail {

inline constexpr uint8_t kLastNamedCode = 18;

// NULL for an unknown code.
constexpr const char* family_name(uint8_t code) noexcept {
  constexpr const char* kNames[] = {"int",
                                    "uint",
                                    "float",
                                    "handle",
                                    "bfloat",
                                    "complex",
                                    "bool",
                                    "float8_e3m4",
                                    "float8_e4m3",
                                    "float8_e4m3b11fnuz",
                                    "float8_e4m3fn",
                                    "float8_e4m3fnuz",
                                    "float8_e5m2",
                                    "float8_e5m2fnuz",
                                    "float8_e8m0fnu",
                                    "float6_e2m3fn",
                                    "float6_e3m2fn",
                                    "float4_e2m1fn",
                                    "bcomplex"};
  return code <= kLastNamedCode ? kNames[code] : nullptr;
}

constexpr bool name_has_bits(DLDataType dtype) noexcept {
  return dtype.code < kDLBool || dtype.code > 17 || (dtype.code == kDLBool && dtype.bits != 8);
}

}  // namespace detail

// As NumPy and torch spell it, such as "float32" or "float8_e4m3fn".
DLX_COLD inline std::string to_string(DLDataType dtype) {
  const std::string bits = std::to_string(dtype.bits);
  const char* family = detail::family_name(dtype.code);
  std::string name = family == nullptr
                         ? "code " + std::to_string(dtype.code) + " of " + bits + " bits"
                         : family + (detail::name_has_bits(dtype) ? bits : "");
  if (dtype.lanes != 1) name += " x" + std::to_string(dtype.lanes);
  return name;
}

DLX_END_NAMESPACE
