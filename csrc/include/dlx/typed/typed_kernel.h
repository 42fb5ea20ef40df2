// A typed kernel: its variants, the rules that they must keep, and the ways to list them.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <tuple>
#include <type_traits>

#include "../shapes/shape.h"
#include "parameters.h"

DLX_BEGIN_NAMESPACE
namespace detail {

// `Functions` point to the variants of one kernel.
template <class... Functions>
struct TypedKernel {
  using First = TypedSignature<std::tuple_element_t<0, std::tuple<Functions...>>>;
  static constexpr size_t kNamed = First::count(&TypedParameter::has_name);
  static constexpr size_t kPassed = First::count(&TypedParameter::is_passed);
  static constexpr size_t kInputs = First::count(&TypedParameter::is_input);
  static constexpr size_t kOutputs = First::count(&TypedParameter::is_output);
  static constexpr size_t kAllocated = First::count(&TypedParameter::is_allocated);

  static constexpr std::array<TypedParameter, sizeof...(Functions)> variants_of(
      size_t at) noexcept {
    return {TypedSignature<Functions>::kParameters[at]...};
  }

  static constexpr bool are_alike() noexcept {
    bool alike = ((TypedSignature<Functions>::count(&TypedParameter::has_name) == kNamed) && ...);
    for (size_t at = 0; alike && at < kNamed; ++at) {
      for (const TypedParameter& each : variants_of(at))
        alike &= each.is_like(First::kParameters[at]);
    }
    return alike;
  }

  // Whether a variant differs from another one only in a dtype that no call gives.
  static constexpr bool has_hidden_variant() noexcept {
    constexpr Kind kLastKinds[] = {TypedSignature<Functions>::last_kind()...};
    constexpr const TypedParameter* kVariants[] = {
        TypedSignature<Functions>::kParameters.data()...};
    for (size_t one = 0; one < sizeof...(Functions); ++one) {
      for (size_t other = 0; other < one; ++other) {
        bool same_call = kLastKinds[one] == kLastKinds[other];
        bool differs = false;
        for (size_t at = 0; same_call && at < kNamed; ++at) {
          if (same(kVariants[one][at].dtype, kVariants[other][at].dtype)) continue;
          differs = true;
          same_call = !kVariants[one][at].is_input();
        }
        if (same_call && differs) return true;
      }
    }
    return false;
  }

  static_assert(First::has_required_input(), "a kernel needs an In or InOut that is not optional");
  static_assert(((TypedSignature<Functions>::count(&TypedParameter::has_name, kNamed) == kNamed &&
                  TypedSignature<Functions>::kParameters.size() <= kNamed + 1) &&
                 ...),
                "OnGpu or OnAnyDevice must be the last parameter");
  static_assert(First::has_valid_axes(),
                "'*' may stand only first, and '_' not in an Out or a Scratch");
  static_assert(First::knows_all_sizes(),
                "each letter must stand in an argument that is not optional: alone, or as the only "
                "new letter of a sum or a product");
  static_assert(First::count_formulas(&TypedParameter::has_name) <= NamedSizes::kMostFormulas,
                "a kernel may have at most 64 axes with arithmetic");
  static_assert(kOutputs == 0 || std::is_void_v<typename First::Result>,
                "a kernel with an Out returns void");
  static_assert(are_alike(), "the variants of a kernel may differ only in dtypes and device");
  static_assert(!are_alike() || !has_hidden_variant(),
                "a call cannot choose the dtype of an Out or a Scratch; make it follow from the "
                "inputs' dtypes, or take the result as an InOut");

  std::tuple<Functions...> functions;
  std::array<std::string, kNamed> names;
};

template <class... Functions>
constexpr std::tuple<Functions...> as_variants(std::tuple<Functions...> variants) {
  return variants;
}
template <class Result, class... Types>
constexpr std::tuple<Result (*)(Types...)> as_variants(Result (*function)(Types...)) {
  return {function};
}
template <class Lambda, class = decltype(&Lambda::operator())>
constexpr auto as_variants(Lambda lambda) {
  return as_variants(+lambda);
}

template <class... Functions>
TypedKernel<Functions...> kernel_of(const std::tuple<Functions...>& variants) {
  return {variants, {}};
}

template <class... Elements, class Choose>
constexpr auto for_dtypes(Choose choose) noexcept {
  return std::tuple_cat(as_variants(choose(static_cast<Elements*>(nullptr)))...);
}

}  // namespace detail

// One kernel from several functions that differ in their dtypes or their device. A call runs the
// first that fits its tensors.
template <class... Functions>
constexpr auto variants(Functions... functions) noexcept {
  return std::tuple_cat(detail::as_variants(functions)...);
}

// The variants of a function template for some element types: DLX_FOR_DTYPES(scale, float, double).
#define DLX_FOR_DTYPES(function, ...)   \
  dlx::detail::for_dtypes<__VA_ARGS__>( \
      [](auto* element) { return &function<std::remove_pointer_t<decltype(element)>>; })

// NOLINTBEGIN(bugprone-macro-parentheses): a template's name cannot stand in brackets

// The variants of a template with two element types, one for each pair:
// DLX_FOR_DTYPE_PAIRS(gather, (float, double), (int32_t, int64_t)).
#define DLX_FOR_DTYPE_PAIRS(function, firsts, seconds)                              \
  dlx::detail::for_dtypes<DLX_WITHOUT_BRACKETS firsts>([](auto* first) {            \
    using DlxFirst = std::remove_pointer_t<decltype(first)>;                        \
    return dlx::detail::for_dtypes<DLX_WITHOUT_BRACKETS seconds>([](auto* second) { \
      return &function<DlxFirst, std::remove_pointer_t<decltype(second)>>;          \
    });                                                                             \
  })
#define DLX_WITHOUT_BRACKETS(...) __VA_ARGS__
// NOLINTEND(bugprone-macro-parentheses)

DLX_END_NAMESPACE
