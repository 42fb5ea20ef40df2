// The ways to write an axis of a typed kernel, and reading them at compile time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "shape.h"

DLX_BEGIN_NAMESPACE
namespace detail {

// C++17 takes no string as a template argument, so a short one becomes the digits of a number.
enum class PackedAxis : uint64_t {};
enum class FixedAxis : int64_t {};
inline constexpr char kAxisAlphabet[] =
    "?abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+-*/()_";
inline constexpr uint64_t kAxisBase = sizeof(kAxisAlphabet) - 1;
inline constexpr size_t kMostPacked = 10;

// Text that is built at compile time.
template <size_t kRoom>
struct FixedText {
  char characters[kRoom] = {};
  size_t size = 0;

  constexpr void put(char character) noexcept { characters[size++] = character; }
  constexpr void put(const char* text) noexcept {
    while (*text != 0) put(*text++);
  }
  constexpr void put_number(int64_t number) noexcept {
    if (number > 9) put_number(number / 10);
    put(static_cast<char>('0' + number % 10));
  }
};

constexpr bool is_letter(char character) noexcept {
  return (character >= 'a' && character <= 'z') || (character >= 'A' && character <= 'Z');
}

inline constexpr size_t kMostAxisCharacters = 64;
using AxisText = FixedText<kMostAxisCharacters + 1>;

template <class Given>
inline constexpr bool kIsAxisType =
    std::is_same_v<Given, char> || std::is_same_v<Given, PackedAxis> ||
    std::is_same_v<Given, FixedAxis> || std::is_same_v<Given, const char*>;

// Empty for what cannot be an axis.
template <class Given>
constexpr AxisText text_of_axis([[maybe_unused]] Given given) noexcept {
  AxisText text;
  if constexpr (std::is_same_v<Given, char>) {
    if (is_letter(given) || given == '*' || given == '_') text.put(given);
  } else if constexpr (std::is_same_v<Given, FixedAxis>) {
    if (static_cast<int64_t>(given) >= 0) text.put_number(static_cast<int64_t>(given));
  } else if constexpr (std::is_same_v<Given, PackedAxis>) {
    for (auto rest = static_cast<uint64_t>(given); rest != 0; rest /= kAxisBase) {
      text.put(kAxisAlphabet[rest % kAxisBase]);
    }
  } else if constexpr (std::is_same_v<Given, const char*>) {
    for (; *given != 0; ++given) {
      if (text.size == kMostAxisCharacters) return {};
      text.put(*given);
    }
  } else {
    text.put('1');  // TypedTensor has a message of its own for this
  }
  return text;
}

// The names of a typed kernel. '*' is the name 0, and each letter has a number of its own below 64.
struct Letters {
  // The number of the name that starts at `at`, which then moves behind it. -1 where none does.
  static constexpr int read(const char*& at) noexcept { return is_letter(*at) ? *at++ - '@' : -1; }
};

// Reads an axis that is a name, a number or a formula. `Names` is like Letters.
template <class Names>
class AxisParser {
  using Kind = ShapeTerm::Kind;

 public:
  constexpr AxisParser(const char* text, Names names) : at_(text), names_(names) {
    if ((next() == '*' || next() == '_') && text[1] == 0) {
      add(ShapeTerm::leaf(next() == '*' ? Kind::kGroup : Kind::kAny, 0));
    } else {
      read_sum();
      is_valid = is_valid && next() == 0;
    }
  }

  ShapeTerm terms[kMostAxisCharacters] = {};  // the last one in use is the root
  int count = 0;
  bool is_valid = true;

 private:
  constexpr char next() const noexcept { return *at_; }
  constexpr bool take(char wanted) noexcept {
    if (!is_valid || next() != wanted) return false;
    ++at_;
    return true;
  }
  constexpr void add(const ShapeTerm& term) noexcept {
    if (count == kMostAxisCharacters) {
      is_valid = false;
    } else {
      terms[count++] = term;
    }
  }

  constexpr void read_sum() {
    read_product();
    while (is_valid && (next() == '+' || next() == '-')) {
      const Kind kind = *at_++ == '+' ? Kind::kAdd : Kind::kSubtract;
      const int left = count - 1;
      read_product();
      add(ShapeTerm::join(kind, terms, left, count - 1));
    }
  }

  constexpr void read_product() {
    read_operand();
    while (is_valid && (next() == '*' || next() == '/')) {
      const Kind kind = *at_++ == '*' ? Kind::kMultiply : Kind::kDivide;
      if (kind == Kind::kDivide) is_valid = take('/');
      const int left = count - 1;
      read_operand();
      add(ShapeTerm::join(kind, terms, left, count - 1));
    }
  }

  constexpr void read_operand() {
    if (take('(')) {
      read_sum();
      is_valid = take(')');
    } else if (const int name = names_.read(at_); name >= 0) {
      add(ShapeTerm::leaf(Kind::kName, name));
    } else {
      const char* first = at_;
      int64_t number = 0;
      while (is_valid && next() >= '0' && next() <= '9') {
        const int digit = *at_++ - '0';
        is_valid = number <= (INT64_MAX - digit) / 10;
        if (is_valid) number = number * 10 + digit;
      }
      is_valid = is_valid && at_ != first;
      add(ShapeTerm::leaf(Kind::kNumber, number));
    }
  }

  const char* at_;
  Names names_;
};

template <auto kGiven>
struct ParsedAxis {
  static constexpr AxisText kText = text_of_axis(kGiven);
  static constexpr AxisParser<Letters> kParsed{kText.characters, {}};
  static_assert(
      kParsed.is_valid,
      "an axis is a letter, '*', '_', Fixed<3>, or text of letters, numbers, + - * // and "
      "brackets, without spaces: up to 10 characters as in \"d//2\"_axis, or up to 64 in a "
      "constexpr char array");
  static constexpr ShapeAxis kValue{kParsed.terms[kParsed.count - 1], kParsed.terms,
                                    kText.characters};
};

}  // namespace detail

// An axis of exactly that size.
template <int64_t kSize>
inline constexpr auto Fixed = static_cast<detail::FixedAxis>(kSize);

// An axis with arithmetic, as in "2*d"_axis or "(n+7)//8"_axis, of at most 10 characters. Put a
// longer text in a constexpr char array, and give that as the axis.
constexpr detail::PackedAxis operator""_axis(const char* text, size_t size) noexcept {
  uint64_t packed = 0;
  for (size_t at = size; at > 0; --at) {
    uint64_t digit = detail::kAxisBase - 1;
    while (digit > 0 && detail::kAxisAlphabet[digit] != text[at - 1]) --digit;
    if (digit == 0 || size > detail::kMostPacked) return {};
    packed = packed * detail::kAxisBase + digit;
  }
  return static_cast<detail::PackedAxis>(packed);
}

DLX_END_NAMESPACE
