// The 16-bit floats, which convert to and from float on the host and in CUDA code.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "abi.h"

DLX_BEGIN_NAMESPACE
namespace detail {

template <class To, class From>
DLX_HOST_DEVICE inline To same_bits(From from) noexcept {
  To to;
  memcpy(&to, &from, sizeof(to));  // CUDA and HIP code has it only without std::
  return to;
}

// Drops the lowest `count` bits. It rounds to the nearest result, and a tie to the even one.
DLX_HOST_DEVICE inline uint32_t round_off(uint32_t bits, uint32_t count) noexcept {
  return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

inline constexpr uint32_t kFloatInfinity = 0xFFU << 23;
inline constexpr uint32_t kHalfInfinity = 0x1FU << 10;
// A float's exponent is stored with 127 added, and a half's with 15.
inline constexpr uint32_t kBiasGap = 127 - 15;

DLX_HOST_DEVICE inline uint16_t bfloat_from(float value) noexcept {
  const auto bits = same_bits<uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFF) > kFloatInfinity;
  return static_cast<uint16_t>(is_nan ? bits >> 16 | 0x40 : round_off(bits, 16));
}

DLX_HOST_DEVICE inline uint16_t half_from(float value) noexcept {
#ifdef __CUDA_ARCH__
  uint16_t half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
#else
  const auto bits = same_bits<uint32_t>(value);
  const uint32_t size = bits & 0x7FFFFFFF;
  const uint32_t exponent = size >> 23;
  uint32_t half = 0;
  if (size > kFloatInfinity) {
    half = kHalfInfinity | 0x200;
  } else if (exponent >= kBiasGap + 31) {
    half = kHalfInfinity;
  } else if (exponent > kBiasGap) {
    half = round_off(size - (kBiasGap << 23), 13);
  } else if (exponent + 10 >= kBiasGap) {  // a subnormal half, which stores the leading 1 too
    half = round_off((size & 0x7FFFFF) | 0x800000, kBiasGap + 14 - exponent);
  }
  return static_cast<uint16_t>((bits >> 16 & 0x8000) | half);
#endif
}

DLX_HOST_DEVICE inline float half_to_float(uint16_t half) noexcept {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
#else
  const uint32_t size = half & 0x7FFFU;
  uint32_t bits = (size << 13) + (kBiasGap << 23);
  if (size >= kHalfInfinity) bits |= kFloatInfinity;
  if (size < 0x400) bits = same_bits<uint32_t>(static_cast<float>(size) * 0x1p-24F);
  return same_bits<float>((half & 0x8000U) << 16 | bits);
#endif
}

}  // namespace detail

// Half or BFloat16. It converts to and from float by itself, so arithmetic on it is float's. A
// float is rounded to the nearest value, as torch does.
template <uint8_t kCode>
struct Float16 {
  Float16() = default;
  DLX_HOST_DEVICE Float16(float value) noexcept
      : bits(kCode == kDLFloat ? detail::half_from(value) : detail::bfloat_from(value)) {}

  // An integer could mean the value or the bits. Write 1.0F for a value, or assign to `bits`.
  template <class Integer, class = std::enable_if_t<std::is_integral_v<Integer>>>
  Float16(Integer) = delete;

  DLX_HOST_DEVICE operator float() const noexcept {
    return kCode == kDLFloat ? detail::half_to_float(bits)
                             : detail::same_bits<float>(uint32_t{bits} << 16);
  }

  uint16_t bits;  // as they lie in memory
};
using Half = Float16<kDLFloat>;       // float16
using BFloat16 = Float16<kDLBfloat>;  // bfloat16

DLX_END_NAMESPACE
