// A typed kernel's parameters as constants, and as the text that its Python signature shows.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>

#include "device.h"
#include "dtype.h"
#include "typed.h"

DLX_BEGIN_NAMESPACE
namespace detail {

template <class Visit, size_t... kAt>
DLX_INLINE void for_each_index([[maybe_unused]] const Visit& visit,
                               std::index_sequence<kAt...> /*all*/) {
  (visit(std::integral_constant<size_t, kAt>()), ...);
}

// A loop whose index is a constant.
template <size_t kCount, class Visit>
DLX_INLINE void for_each_index(const Visit& visit) {
  for_each_index(visit, std::make_index_sequence<kCount>());
}

// An axis is its fixed size, or the negative of its character.
template <class Value>
constexpr int64_t axis_code(Value value) noexcept {
  return std::is_same_v<Value, char> ? -static_cast<int64_t>(value) : static_cast<int64_t>(value);
}
inline constexpr int64_t kLeadingAxes = axis_code('*');
inline constexpr int64_t kAnySize = axis_code('_');

constexpr bool is_named(int64_t code) noexcept {
  return (-code >= 'a' && -code <= 'z') || (-code >= 'A' && -code <= 'Z');
}

// Each letter, and '*', has a place of its own below 64.
constexpr int place_of(int64_t code) noexcept {
  return code == kLeadingAxes ? 0 : static_cast<int>(-code) - '@';
}

enum class Kind : uint8_t { kIn, kInOut, kOut, kSize, kScalar, kOnGpu, kOnAnyDevice };

struct Parameter {
  Kind kind;
  bool is_optional = false;
  bool is_strided = false;
  DLDataType dtype{};
  int rank = 0;
  const int64_t* axes = nullptr;

  constexpr bool is_input() const noexcept { return kind == Kind::kIn || kind == Kind::kInOut; }
  constexpr bool is_output() const noexcept { return kind == Kind::kOut; }
  constexpr bool has_name() const noexcept { return kind < Kind::kOnGpu; }
  constexpr bool is_passed() const noexcept { return has_name() && !is_output(); }
  constexpr bool has_leading_axes() const noexcept { return rank > 0 && axes[0] == kLeadingAxes; }

  // Whether the two differ in their dtypes at most.
  constexpr bool is_like(const Parameter& other) const noexcept {
    bool like = kind == other.kind && is_optional == other.is_optional &&
                is_strided == other.is_strided && rank == other.rank;
    for (int axis = 0; like && axis < rank; ++axis) like = axes[axis] == other.axes[axis];
    return like;
  }
};

template <class P>
struct Described {
  static constexpr Parameter kValue{std::is_same_v<P, OnGpu>         ? Kind::kOnGpu
                                    : std::is_same_v<P, OnAnyDevice> ? Kind::kOnAnyDevice
                                                                     : Kind::kScalar};
};

template <char kName>
struct Described<Size<kName>> {
  static_assert(is_named(axis_code(kName)), "a size's name is a letter");
  static constexpr int64_t kAxes[] = {axis_code(kName)};
  static constexpr Parameter kValue{Kind::kSize, false, false, {}, 1, kAxes};
};

template <Role kRole, bool kStrided, class T, auto... kGiven>
struct Described<TypedTensor<kRole, kStrided, T, kGiven...>> {
  using Tensor = TypedTensor<kRole, kStrided, T, kGiven...>;
  static constexpr int64_t kAxes[] = {axis_code(kGiven)..., 0};
  static constexpr Parameter kValue{static_cast<Kind>(kRole), false, kStrided, dtype_of<T>,
                                    sizeof...(kGiven),        kAxes};
  static_assert((true && ... && (kGiven >= 0)), "a size may not be negative; '_' is any size");
};

template <Role kRole, bool kStrided, class T, auto... kGiven>
struct Described<std::optional<TypedTensor<kRole, kStrided, T, kGiven...>>>
    : Described<TypedTensor<kRole, kStrided, T, kGiven...>> {
  static_assert(kRole != Role::kOut, "an output cannot be optional");
  static constexpr Parameter kValue{
      static_cast<Kind>(kRole), true, kStrided, dtype_of<T>, sizeof...(kGiven), Described::kAxes};
};

template <class Function>
struct Signature;

template <class Returned, class... Types>
struct Signature<Returned (*)(Types...)> {
  using Result = Returned;
  template <size_t kAt>
  using Type = std::tuple_element_t<kAt, std::tuple<Types...>>;

  static constexpr std::array<Parameter, sizeof...(Types)> kParameters{
      Described<std::decay_t<Types>>::kValue...};

  using Test = bool (Parameter::*)() const noexcept;
  static constexpr size_t count(Test test, size_t end = sizeof...(Types)) noexcept {
    size_t found = 0;
    for (size_t at = 0; at < end; ++at) found += (kParameters[at].*test)() ? 1 : 0;
    return found;
  }

  // The position of the parameter that passes `test` after `skipped` others have.
  static constexpr size_t find(Test test, size_t skipped) noexcept {
    size_t at = 0;
    while (count(test, at + 1) <= skipped) ++at;
    return at;
  }

  static constexpr Kind last_kind() noexcept { return kParameters.back().kind; }

  static constexpr bool runs_on(DLDeviceType type) noexcept {
    return last_kind() == Kind::kOnAnyDevice ? !has_opaque_data(type)
           : last_kind() == Kind::kOnGpu     ? is_gpu(type)
                                             : is_host(type);
  }

  static constexpr bool has_required_input() noexcept {
    bool found = false;
    for (const Parameter& each : kParameters) found |= each.is_input() && !each.is_optional;
    return found;
  }

  static constexpr bool has_valid_axes() noexcept {
    bool valid = true;
    for (const Parameter& each : kParameters) {
      for (int axis = 0; axis < each.rank; ++axis) {
        const int64_t code = each.axes[axis];
        valid &= code >= 0 || is_named(code) || (code == kAnySize && !each.is_output()) ||
                 (code == kLeadingAxes && axis == 0);
      }
    }
    return valid;
  }

  static constexpr bool knows_output_sizes() noexcept {
    uint64_t given = 0;
    uint64_t needed = 0;
    for (const Parameter& each : kParameters) {
      for (int axis = 0; axis < each.rank && !each.is_optional; ++axis) {
        const int64_t code = each.axes[axis];
        if (!is_named(code) && code != kLeadingAxes) continue;
        (each.is_output() ? needed : given) |= uint64_t{1} << place_of(code);
      }
    }
    return (needed & ~given) == 0;
  }
};

// Text that is built at compile time.
struct FixedText {
  char characters[512] = {};
  size_t size = 0;

  constexpr void put(char character) noexcept { characters[size++] = character; }
  constexpr void put(const char* text) noexcept {
    while (*text != 0) put(*text++);
  }
  constexpr void put_number(int64_t number) noexcept {
    if (number > 9) put_number(number / 10);
    put(static_cast<char>('0' + number % 10));
  }
  constexpr void put_dtype(DLDataType dtype) noexcept {
    put(dtype.code <= kLastNamedCode ? family_name(dtype.code) : "unknown");
    if (name_has_bits(dtype)) put_number(dtype.bits);
    if (dtype.lanes == 1) return;
    put("_x");
    put_number(dtype.lanes);
  }
};

// Such as "mutated float32|float64[*, d]", with a dtype for each variant unless all have the same.
// torch_dlpack_ext.custom_op reads this, also from modules that were built with an earlier kit.
template <size_t kVariants>
constexpr FixedText spell_tensor(const std::array<Parameter, kVariants>& variants) noexcept {
  const Parameter& first = variants[0];
  FixedText text;
  if (first.kind == Kind::kInOut) text.put("mutated ");
  if (first.is_strided) text.put("strided ");
  bool differ = false;
  for (const Parameter& each : variants) differ |= !same(each.dtype, first.dtype);
  for (size_t at = 0; at < (differ ? kVariants : 1); ++at) {
    if (at > 0) text.put('|');
    text.put_dtype(variants[at].dtype);
  }
  text.put('[');
  for (int axis = 0; axis < first.rank; ++axis) {
    if (axis > 0) text.put(", ");
    if (first.axes[axis] >= 0) {
      text.put_number(first.axes[axis]);
    } else {
      text.put(static_cast<char>(-first.axes[axis]));
    }
  }
  text.put(']');
  return text;
}

}  // namespace detail
DLX_END_NAMESPACE
