// Reads the shapes of a declaration, such as "*rows 2*d", at run time. shape_text.py is its twin.
#pragma once

#include <algorithm>
#include <cstddef>
#include <list>
#include <string>
#include <string_view>
#include <vector>

#include "../core/error.h"
#include "declaration.h"
#include "shape.h"
#include "shape_text.h"

DLX_BEGIN_NAMESPACE
namespace detail {

// Numbers the names in all shapes of one operator, and owns what their axes point to.
class ShapeNames {
  using Kind = ShapeTerm::Kind;

 public:
  ShapeNames() = default;
  ShapeNames(const ShapeNames&) = delete;
  ShapeNames& operator=(const ShapeNames&) = delete;

  bool has(const std::string& name) const {
    return std::find(names_.begin(), names_.end(), name) != names_.end();
  }

  int number_of(const std::string& name) {
    if (!has(name)) names_.push_back(name);
    if (names_.size() > kMostNames) {
      fail(ErrorKind::kValue, "the shapes have more than ", kMostNames, " names; use _ for some");
    }
    return static_cast<int>(std::find(names_.begin(), names_.end(), name) - names_.begin());
  }

  std::vector<ShapeAxis> parse(std::string_view shape) {
    if (shape.size() > kMostCharacters) {
      fail(ErrorKind::kValue, "a shape has more than ", kMostCharacters, " characters; shorten it");
    }
    std::vector<ShapeAxis> axes;
    size_t start = 0;
    int depth = 0;
    // A space ends an axis, unless it stands inside brackets.
    for (size_t at = 0; at <= shape.size(); ++at) {
      if (at == shape.size() || (is_space(shape[at]) && depth <= 0)) {
        if (at > start) axes.push_back(parse_axis(shape.substr(start, at - start)));
        start = at + 1;
      } else {
        depth += (shape[at] == '(' ? 1 : 0) - (shape[at] == ')' ? 1 : 0);
      }
    }
    if (std::count_if(axes.begin(), axes.end(), is_group) > 1) {
      fail(ErrorKind::kValue, "the shape '", std::string(shape), "' has two *names; keep one");
    }
    return axes;
  }

  static bool is_group(const ShapeAxis& axis) noexcept { return axis.root.kind == Kind::kGroup; }

 private:
  static constexpr size_t kMostCharacters = 1000;
  static constexpr size_t kMostNames = 64;

  struct Reader {
    int read(const char*& at) const {
      std::string_view rest = at;
      if (!is_name(rest.substr(0, 1)) || *at == '_') return -1;
      const std::string_view name = take_token(rest);
      at += name.size();
      return owner->number_of(std::string(name));
    }
    ShapeNames* owner;
  };

  static bool is_name(std::string_view text) noexcept {
    return !text.empty() && (text[0] < '0' || text[0] > '9') &&
           std::all_of(text.begin(), text.end(), is_in_name);
  }

  static bool is_space(char each) noexcept { return static_cast<unsigned char>(each) <= ' '; }

  // A space stays only where it parts two names, which is an error.
  static std::string without_spaces(const std::string& text) {
    std::string kept;
    for (size_t at = 0; at < text.size(); ++at) {
      const bool parts_names = !kept.empty() && is_in_name(kept.back()) && is_in_name(text[at + 1]);
      if (!is_space(text[at]) || parts_names) kept += text[at];
    }
    return kept;
  }

  ShapeAxis parse_axis(std::string_view given) {
    const std::string& text = texts_.emplace_back(given);
    const auto leaf = [&](Kind kind, int value) {
      return ShapeAxis{ShapeTerm::leaf(kind, value), nullptr, text.c_str()};
    };
    if (text == "...") return leaf(Kind::kGroup, -1);
    if (text[0] == '_' && is_name(text)) return leaf(Kind::kAny, 0);
    if (text[0] == '*' && is_name(text.substr(1))) {
      return leaf(Kind::kGroup, text[1] == '_' ? -1 : number_of(text));
    }
    const std::string formula = without_spaces(text);
    const AxisParser<Reader> parsed(formula.c_str(), {this});
    if (!parsed.is_valid || text == "*") {
      fail(ErrorKind::kValue, "the axis '", text, "' cannot be read; write it as _, as *name, or ",
           "with names, numbers, + - * // and brackets");
    }
    const auto& terms = terms_.emplace_back(parsed.terms, parsed.terms + parsed.count);
    return {terms.back(), terms.data(), text.c_str()};
  }

  std::vector<std::string> names_;
  std::list<std::string> texts_;
  std::list<std::vector<ShapeTerm>> terms_;
};

}  // namespace detail
DLX_END_NAMESPACE
