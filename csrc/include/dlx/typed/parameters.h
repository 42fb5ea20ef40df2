// A typed kernel's parameters as constants, and as the text that its Python signature shows.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "../core/device.h"
#include "../core/dtype.h"
#include "../shapes/shape.h"
#include "../shapes/shape_text.h"
#include "../typed.h"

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

enum class Kind : uint8_t { kIn, kInOut, kOut, kScratch, kSize, kScalar, kOnGpu, kOnAnyDevice };

struct TypedParameter {
  Kind kind;
  bool is_optional = false;
  Strides strides = Strides::kContiguous;
  DLDataType dtype{};
  int rank = 0;
  const ShapeAxis* axes = nullptr;

  constexpr bool is_input() const noexcept { return kind == Kind::kIn || kind == Kind::kInOut; }
  constexpr bool is_output() const noexcept { return kind == Kind::kOut; }
  constexpr bool is_allocated() const noexcept { return is_output() || kind == Kind::kScratch; }
  constexpr bool has_name() const noexcept { return kind < Kind::kOnGpu; }
  constexpr bool is_passed() const noexcept { return has_name() && !is_allocated(); }
  constexpr bool has_leading_axes() const noexcept {
    return rank > 0 && axes[0].root.kind == ShapeTerm::Kind::kGroup;
  }

  // Whether the two differ in their dtypes at most.
  constexpr bool is_like(const TypedParameter& other) const noexcept {
    bool like = kind == other.kind && is_optional == other.is_optional &&
                strides == other.strides && rank == other.rank;
    for (int axis = 0; like && axis < rank; ++axis) {
      like = std::string_view(axes[axis].text) == other.axes[axis].text;
    }
    return like;
  }
};

template <class P>
struct Described {
  static constexpr TypedParameter kValue{std::is_same_v<P, OnGpu>         ? Kind::kOnGpu
                                         : std::is_same_v<P, OnAnyDevice> ? Kind::kOnAnyDevice
                                                                          : Kind::kScalar};
};

template <char kName>
struct Described<Size<kName>> {
  static_assert(is_letter(kName), "a size's name is a letter");
  static constexpr TypedParameter kValue{Kind::kSize, false, {}, {}, 1, &ParsedAxis<kName>::kValue};
};

template <char kName>
struct Described<std::optional<Size<kName>>> {
  static constexpr TypedParameter kValue{Kind::kSize, true, {},
                                         {},          1,    Described<Size<kName>>::kValue.axes};
};

template <Role kRole, Strides kStrides, class T, auto... kGiven>
struct Described<TypedTensor<kRole, kStrides, T, kGiven...>> {
  using Tensor = TypedTensor<kRole, kStrides, T, kGiven...>;
  static constexpr ShapeAxis kAxes[] = {ParsedAxis<kGiven>::kValue..., {}};
  static constexpr TypedParameter kValue{static_cast<Kind>(kRole), false, kStrides, dtype_of<T>,
                                         sizeof...(kGiven),        kAxes};
};

template <Role kRole, Strides kStrides, class T, auto... kGiven>
struct Described<std::optional<TypedTensor<kRole, kStrides, T, kGiven...>>>
    : Described<TypedTensor<kRole, kStrides, T, kGiven...>> {
  static_assert(kRole == Role::kIn || kRole == Role::kInOut, "only an input can be optional");
  static constexpr TypedParameter kValue{
      static_cast<Kind>(kRole), true, kStrides, dtype_of<T>, sizeof...(kGiven), Described::kAxes};
};

template <class Function>
struct TypedSignature;

template <class Returned, class... Types>
struct TypedSignature<Returned (*)(Types...)> {
  using Result = Returned;
  template <size_t kAt>
  using Type = std::tuple_element_t<kAt, std::tuple<Types...>>;

  static constexpr std::array<TypedParameter, sizeof...(Types)> kParameters{
      Described<std::decay_t<Types>>::kValue...};

  using Test = bool (TypedParameter::*)() const noexcept;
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
    for (const TypedParameter& each : kParameters) found |= each.is_input() && !each.is_optional;
    return found;
  }

  static constexpr bool has_valid_axes() noexcept {
    bool valid = true;
    for (const TypedParameter& each : kParameters) {
      for (int axis = 0; axis < each.rank; ++axis) {
        const ShapeTerm::Kind kind = each.axes[axis].root.kind;
        valid &= kind != ShapeTerm::Kind::kAny || !each.is_allocated();
        valid &= kind != ShapeTerm::Kind::kGroup || axis == 0;
      }
    }
    return valid;
  }

  static constexpr size_t count_formulas(Test test) noexcept {
    size_t found = 0;
    for (const TypedParameter& each : kParameters) {
      for (int axis = 0; axis < each.rank && (each.*test)(); ++axis) {
        found += each.axes[axis].is_formula() ? 1 : 0;
      }
    }
    return found;
  }

  // The names that the required arguments give, together with the argument at `also`.
  static constexpr uint64_t names_given(size_t also) noexcept {
    for (uint64_t known = 0;;) {
      const uint64_t before = known;
      for (size_t at = 0; at < kParameters.size(); ++at) {
        const TypedParameter& each = kParameters[at];
        if (!each.is_passed() || (each.is_optional && at != also)) continue;
        for (int axis = 0; axis < each.rank; ++axis) {
          if (each.axes[axis].root.is_settled_by(known)) known |= each.axes[axis].root.names;
        }
      }
      if (known == before) return known;
    }
  }

  static constexpr bool knows_all_sizes() noexcept {
    bool knows = true;
    for (size_t at = 0; at < kParameters.size(); ++at) {
      const uint64_t known = names_given(at);
      for (int axis = 0; axis < kParameters[at].rank; ++axis) {
        knows &= (kParameters[at].axes[axis].root.names & ~known) == 0;
      }
    }
    return knows;
  }
};

using TensorText = FixedText<2048>;

constexpr void put_dtype(TensorText& text, DLDataType dtype) noexcept {
  text.put(dtype.code <= kLastNamedCode ? family_name(dtype.code) : "unknown");
  if (name_has_bits(dtype)) text.put_number(dtype.bits);
  if (dtype.lanes == 1) return;
  text.put("_x");
  text.put_number(dtype.lanes);
}

// Such as "mutated float32|float64[*, d]", with a dtype for each variant unless all have the same.
template <size_t kVariants>
constexpr TensorText spell_tensor(const std::array<TypedParameter, kVariants>& variants) noexcept {
  const TypedParameter& first = variants[0];
  TensorText text;
  if (first.is_optional) text.put("optional ");
  if (first.kind == Kind::kInOut) text.put("mutated ");
  if (first.strides == Strides::kAny) text.put("strided ");
  if (first.strides == Strides::kRows) text.put("rows ");
  bool differ = false;
  for (const TypedParameter& each : variants) differ |= !same(each.dtype, first.dtype);
  for (size_t at = 0; at < (differ ? kVariants : 1); ++at) {
    if (at > 0) text.put('|');
    put_dtype(text, variants[at].dtype);
  }
  text.put('[');
  for (int axis = 0; axis < first.rank; ++axis) {
    if (axis > 0) text.put(", ");
    text.put(first.axes[axis].text);
  }
  text.put(']');
  return text;
}

}  // namespace detail
DLX_END_NAMESPACE
