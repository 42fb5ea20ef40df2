// Reads the shapes of a declaration, such as "*rows 2*d", at run time. shape_text.py is its twin.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "declaration.h"
#include "error.h"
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

  std::vector<ShapeAxis> parse(std::string_view shape) {
    if (shape.size() > kMostCharacters) {
      fail(ErrorKind::kValue, "a shape has more than ", kMostCharacters, " characters; shorten it");
    }
    std::vector<ShapeAxis> axes;
    std::string word;
    int depth = 0;
    // Outside brackets a space ends an axis. Inside, it is kept only where it parts two names.
    for (size_t at = 0; at <= shape.size(); ++at) {
      const char each = at < shape.size() ? shape[at] : ' ';
      depth += (each == '(' ? 1 : 0) - (each == ')' ? 1 : 0);
      if (static_cast<unsigned char>(each) > ' ') {
        const bool was_parted = !word.empty() && shape[at - 1] != word.back();
        if (was_parted && is_in_name(word.back()) && is_in_name(each)) word += ' ';
        word += each;
      } else if (!word.empty() && (depth <= 0 || at == shape.size())) {
        axes.push_back(parse_axis(std::exchange(word, {})));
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

  int number_of(const std::string& name) {
    if (!has(name)) names_.push_back(name);
    if (names_.size() > kMostNames) {
      fail(ErrorKind::kValue, "the shapes have more than ", kMostNames, " names; use _ for some");
    }
    return static_cast<int>(std::find(names_.begin(), names_.end(), name) - names_.begin());
  }

  ShapeAxis parse_axis(std::string given) {
    const std::string& text = texts_.emplace_back(std::move(given));
    const auto leaf = [&](Kind kind, int value) {
      return ShapeAxis{ShapeTerm::leaf(kind, value), nullptr, text.c_str()};
    };
    if (text == "...") return leaf(Kind::kGroup, -1);
    if (text[0] == '_' && is_name(text)) return leaf(Kind::kAny, 0);
    if (text[0] == '*' && is_name(text.substr(1))) {
      return leaf(Kind::kGroup, text[1] == '_' ? -1 : number_of(text));
    }
    const AxisParser<Reader> parsed(text.c_str(), {this});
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
