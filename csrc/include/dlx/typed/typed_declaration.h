// The declaration that follows from a typed kernel's signature.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "../core/error.h"
#include "../shapes/declaration.h"
#include "parameters.h"

DLX_BEGIN_NAMESPACE
namespace detail {

template <class T>
inline constexpr bool kIsOptional = false;
template <class T>
inline constexpr bool kIsOptional<std::optional<T>> = true;

template <class T>
inline constexpr bool kIsTuple = false;
template <class... Items>
inline constexpr bool kIsTuple<std::tuple<Items...>> = true;
template <class First, class Second>
inline constexpr bool kIsTuple<std::pair<First, Second>> = true;

template <class T, class = void>
inline constexpr bool kIsList = false;
template <class T>
inline constexpr bool kIsList<T, std::void_t<decltype(std::declval<T&>().front())>> =
    !std::is_convertible_v<T, std::string_view>;

// The type that a schema has for an argument or a result that is no tensor. Empty where it has
// none.
template <class T>
std::string schema_type() {
  if constexpr (std::is_void_v<T>) {
    return "()";
  } else if constexpr (std::is_same_v<T, bool>) {
    return "bool";
  } else if constexpr (std::is_integral_v<T> && !std::is_same_v<T, char>) {
    return "SymInt";
  } else if constexpr (std::is_floating_point_v<T>) {
    return "float";
  } else if constexpr (std::is_convertible_v<T, std::string_view>) {
    return "str";
  } else if constexpr (kIsOptional<T> || kIsList<T>) {
    const std::string inner = schema_type<typename T::value_type>();
    return inner.empty() ? inner : inner + (kIsList<T> ? "[]" : "?");
  } else if constexpr (kIsTuple<T>) {
    std::string items;
    bool are_known = true;
    for_each_index<std::tuple_size_v<T>>([&](auto at) {
      const std::string item = schema_type<std::decay_t<std::tuple_element_t<at, T>>>();
      are_known &= !item.empty();
      append_item(items, item, ", ");
    });
    return are_known ? "(" + items + ")" : "";
  } else {
    return "";
  }
}

// A tensor or a size, with its dtype in each of the kernel's variants.
inline std::string json_parameter(std::string_view name,
                                  const std::vector<TypedParameter>& variants) {
  constexpr const char* kRoles[] = {"in", "inout", "out", "scratch", "size"};
  constexpr const char* kStrides[] = {"contiguous", "rows", "any"};
  const TypedParameter& first = variants[0];
  std::string shape;
  for (int axis = 0; axis < first.rank; ++axis) append_item(shape, first.axes[axis].text, " ");
  std::string text = "{\"name\":" + json_string(name) +
                     ",\"role\":" + json_string(kRoles[static_cast<int>(first.kind)]) +
                     ",\"shape\":" + json_string(shape);
  if (first.kind == Kind::kSize) return text + "}";
  std::string dtypes;
  for (const TypedParameter& each : variants) append_item(dtypes, json_dtype(each.dtype));
  return text + ",\"strides\":" + json_string(kStrides[static_cast<int>(first.strides)]) +
         ",\"dtypes\":[" + dtypes + "]}";
}

// The name in an entry such as "eps=1e-6".
inline std::string name_in(std::string_view entry) {
  return std::string(entry.substr(0, entry.find_first_of(" =")));
}

struct SpeltParameter {
  std::vector<TypedParameter> variants;
  std::string scalar_type;
};

// Not a template, so that a module with many kernels has it once.
inline Declaration declare_parameters(const char* name, const std::vector<std::string>& entries,
                                      const std::vector<SpeltParameter>& parameters,
                                      const std::string& returned) {
  constexpr const char* kRemedy =
      " has a type that a schema lacks; use int, float, bool, str or a list";
  if (returned.empty()) fail(ErrorKind::kValue, "the result", kRemedy);
  std::string arguments;
  std::string outputs;
  std::string typed;
  bool needs_star = false;
  int inputs = 0;
  auto next = parameters.begin();
  for (const std::string& entry : entries) {
    needs_star |= entry == "*";
    if (entry == "*") continue;
    const SpeltParameter& each = *next++;
    const TypedParameter& first = each.variants[0];
    if (first.kind == Kind::kScratch) continue;
    if (first.kind != Kind::kScalar)
      append_item(typed, json_parameter(name_in(entry), each.variants));
    if (first.is_output()) {
      append_item(outputs, "Tensor", ", ");
      continue;
    }
    std::string type = first.kind == Kind::kInOut  ? "Tensor(a" + std::to_string(inputs) + "!)"
                       : first.kind == Kind::kIn   ? "Tensor"
                       : first.kind == Kind::kSize ? "SymInt"
                                                   : each.scalar_type;
    if (type.empty()) fail(ErrorKind::kValue, name_in(entry), kRemedy);
    inputs += first.is_input() ? 1 : 0;
    if (std::exchange(needs_star, false)) append_item(arguments, "*", ", ");
    append_item(arguments, type.append(first.is_optional ? "? " : " ") + entry, ", ");
  }
  if (outputs.find(',') != std::string::npos) outputs = "(" + outputs + ")";
  return Listing::typed(name, "(" + arguments + ") -> " + (outputs.empty() ? returned : outputs),
                        typed);
}

// `entries` has each parameter's name, with its default as in "eps=1e-6", and a "*" before those
// that are given only by keyword. It throws an Error where no schema can say the signature.
template <class Kernel>
Declaration declare_typed(const char* name, const std::vector<std::string>& entries) {
  using First = typename Kernel::First;
  std::vector<SpeltParameter> parameters;
  for_each_index<Kernel::kNamed>([&](auto at) {
    constexpr auto kVariants = Kernel::variants_of(at);
    parameters.push_back({{kVariants.begin(), kVariants.end()},
                          schema_type<std::decay_t<typename First::template Type<at>>>()});
  });
  return declare_parameters(name, entries, parameters,
                            schema_type<std::decay_t<typename First::Result>>());
}

}  // namespace detail
DLX_END_NAMESPACE
