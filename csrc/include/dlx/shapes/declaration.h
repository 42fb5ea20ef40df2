// What a module says of one of its operators, and the JSON in which it lists them all. Later
// releases must keep loading that format; docs/library.md describes it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../core/abi.h"
#include "../core/dtype.h"
#include "shape_text.h"

DLX_BEGIN_NAMESPACE
namespace detail {

inline constexpr int kDeclarationVersion = 1;

inline std::string json_string(std::string_view text) {
  std::string quoted = "\"";
  for (const char each : text) {
    if (static_cast<unsigned char>(each) < 0x20) {
      quoted += {'\\', 'u', '0', '0', "01"[each >> 4], "0123456789abcdef"[each & 15]};
    } else {
      if (each == '"' || each == '\\') quoted += '\\';
      quoted += each;
    }
  }
  return quoted + '"';
}

inline void append_item(std::string& items, const std::string& item, const char* comma = ",") {
  items += (items.empty() ? "" : comma) + item;
}

// As torch spells it.
inline std::string json_dtype(DLDataType dtype) {
  std::string name = to_string(dtype);
  std::replace(name.begin(), name.end(), ' ', '_');
  return json_string(name);
}

// A byte outside ASCII counts as a letter, as most do in Python's names.
constexpr bool is_in_name(char each) noexcept {
  return is_letter(each) || (each >= '0' && each <= '9') || each == '_' ||
         static_cast<unsigned char>(each) >= 0x80;
}

// Removes the name that `text` starts with, or else its first character, and returns that.
inline std::string_view take_token(std::string_view& text) noexcept {
  size_t size = 1;
  while (is_in_name(text[0]) && size < text.size() && is_in_name(text[size])) ++size;
  const std::string_view token = text.substr(0, size);
  text.remove_prefix(size);
  return token;
}

struct Listing;

}  // namespace detail

// What torch_dlpack_ext.custom_op takes, as data. The macros of <dlx/tvm_ffi.h> make one, and each
// method below adds to it.
class Declaration {
 public:
  Declaration(std::string name, std::string schema) noexcept
      : name_(std::move(name)), schema_(std::move(schema)) {}

  // The operator allocates and returns the argument `name`. `like` names a tensor argument, which
  // gives the dtype, the device and, unless shape() does, the shape. Or it names a dtype argument.
  Declaration& output(std::string_view name, std::string_view like) noexcept {
    return add(outputs_, name, detail::json_string(like));
  }

  // The same with a fixed dtype, such as dtype_of<int64_t>. The output also needs a shape().
  Declaration& output(std::string_view name, DLDataType dtype) noexcept {
    return add(outputs_, name, "{\"dtype\":" + detail::json_dtype(dtype) + "}");
  }

  // A tensor's shape, such as "*rows 2*d". An int argument that it names becomes a SymInt.
  Declaration& shape(std::string_view name, std::string_view axes) noexcept {
    for (std::string_view rest = axes; !rest.empty();)
      sizes_.emplace_back(detail::take_token(rest));
    return add(shapes_, name, detail::json_string(axes));
  }

  // A mutated argument that gets no autograd history, such as a workspace.
  Declaration& non_differentiable(std::string_view name) noexcept {
    detail::append_item(non_differentiable_, detail::json_string(name));
    return *this;
  }

 private:
  friend struct detail::Listing;

  Declaration& add(std::string& members, std::string_view name, const std::string& value) {
    detail::append_item(members, detail::json_string(name) + ":" + value);
    return *this;
  }

  // With a plain int, torch.compile would make a new graph for each value of a size.
  std::string schema_with_symbolic_sizes() const {
    std::string schema;
    char quote = 0;  // of the string that a default is in the middle of
    for (std::string_view rest = schema_; !rest.empty();) {
      const std::string_view token = detail::take_token(rest);
      const size_t next = rest.find_first_not_of("? ");
      if (quote == 0 && token == "int" && next != std::string_view::npos) {
        std::string_view after = rest.substr(next);
        if (std::count(sizes_.begin(), sizes_.end(), detail::take_token(after)) != 0 &&
            detail::is_in_name(rest[next])) {
          schema += "SymInt";
          continue;
        }
      }
      schema += token;
      if (token == "\\" && !rest.empty()) {
        schema += detail::take_token(rest);
      } else if (quote == 0 ? token == "\"" || token == "'" : token[0] == quote) {
        quote = quote == 0 ? token[0] : '\0';
      }
    }
    return schema;
  }

  std::string name_;
  std::string schema_;
  std::vector<std::string> sizes_;  // the tokens of all shapes
  // Each is the inside of a JSON object or array.
  std::string outputs_;
  std::string shapes_;
  std::string non_differentiable_;
  std::string typed_;
};

namespace detail {

struct Listing {
  static Declaration typed(std::string name, std::string schema, std::string parameters) {
    Declaration declaration(std::move(name), std::move(schema));
    declaration.typed_ = std::move(parameters);
    return declaration;
  }

  // By name, since the order of a module's source files is the linker's choice.
  static std::string of(std::vector<Declaration> all) {
    std::sort(all.begin(), all.end(), [](auto& a, auto& b) { return a.name_ < b.name_; });
    std::string operators;
    for (const Declaration& each : all) {
      std::string text = "{\"name\":" + json_string(each.name_) +
                         ",\"schema\":" + json_string(each.schema_with_symbolic_sizes());
      if (!each.outputs_.empty()) text += ",\"outputs\":{" + each.outputs_ + "}";
      if (!each.shapes_.empty()) text += ",\"shapes\":{" + each.shapes_ + "}";
      if (!each.non_differentiable_.empty()) {
        text += ",\"non_differentiable\":[" + each.non_differentiable_ + "]";
      }
      if (!each.typed_.empty()) text += ",\"typed\":[" + each.typed_ + "]";
      append_item(operators, text + "}");
    }
    return "{\"version\":" + std::to_string(kDeclarationVersion) + ",\"operators\":[" + operators +
           "]}";
  }
};

}  // namespace detail
DLX_END_NAMESPACE
