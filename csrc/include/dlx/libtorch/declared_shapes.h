// A declaration's `shapes`, held against the arguments on the dispatcher's stack.
#pragma once

#include "torch_tensors.h"

#include <ATen/core/function_schema.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "../shape.h"
#include "../shape_names.h"

DLX_BEGIN_NAMESPACE
namespace libtorch::detail {

// Whether the argument is one value of that kind. It may be optional.
inline bool is_one(const c10::Argument& argument, c10::TypeKind kind) {
  const c10::Type& type = *argument.real_type();
  return (type.kind() == c10::TypeKind::OptionalType ? *type.containedType(0) : type).kind() ==
         kind;
}

class DeclaredShapes {
  using Names = dlx::detail::ShapeNames;
  using Axes = std::vector<ShapeAxis>;

 public:
  // `arguments` are the operator's, which lack the `outputs`.
  DeclaredShapes(const std::map<std::string, std::string>& given,
                 const std::vector<c10::Argument>& arguments,
                 const std::vector<std::string>& outputs) {
    for (const auto& [name, text] : given) outputs_[name] = names_.parse(text);
    for (size_t at = 0; at < arguments.size(); ++at) {
      const c10::Argument& each = arguments[at];
      const bool is_optional = each.type()->kind() == c10::TypeKind::OptionalType;
      if (is_one(each, c10::TypeKind::TensorType)) {
        if (auto found = outputs_.extract(each.name())) {
          inputs_.push_back({each.name(), at, is_optional, std::move(found.mapped())});
        }
      } else if (names_.has(each.name())) {
        if (!is_one(each, c10::TypeKind::IntType) && !is_one(each, c10::TypeKind::SymIntType)) {
          fail(ErrorKind::kValue, "`shapes` has the size ", each.name(),
               ", but the argument of that name is no int; make it one, or rename the size");
        }
        inputs_.push_back({each.name(), at, is_optional, names_.parse(each.name())});
      }
    }
    check_names(outputs);
  }

  bool has(const std::string& output) const { return outputs_.count(output) != 0; }

  // `values` must outlive `sizes`.
  void match(const c10::IValue* values, NamedSizes& sizes) const {
    for (const Input& input : inputs_) {
      const c10::IValue& value = values[input.position];
      if (value.isInt()) {
        sizes.match_number(input.axes[0], value.toInt(), input.name.c_str());
      } else if (value.isTensor() && value.toTensor().defined()) {
        const c10::IntArrayRef shape = value.toTensor().sizes();
        sizes.match_shape(input.axes.data(), input.axes.size(), {shape.data(), shape.size()},
                          input.name.c_str());
      } else if (!input.is_optional) {
        fail(ErrorKind::kType, input.name, " is None, but is not optional; pass a value");
      }
    }
    sizes.solve();
  }

  c10::DimVector shape_of(const std::string& output, const NamedSizes& sizes) const {
    c10::DimVector shape;
    for (const ShapeAxis& axis : outputs_.at(output)) {
      if (Names::is_group(axis)) {
        shape.append(sizes.group(axis).begin(), sizes.group(axis).end());
      } else {
        shape.push_back(sizes.size_of(axis, {output.c_str(), static_cast<int32_t>(shape.size())}));
      }
    }
    return shape;
  }

 private:
  struct Input {
    std::string name;
    size_t position;
    bool is_optional;
    Axes axes;
  };

  // The names that the required inputs give, together with the input `also`.
  uint64_t names_given(const Input* also) const {
    for (uint64_t known = 0;;) {
      const uint64_t before = known;
      for (const Input& input : inputs_) {
        if (input.is_optional && &input != also) continue;
        for (const ShapeAxis& axis : input.axes) {
          if (axis.root.is_settled_by(known)) known |= axis.root.names;
        }
      }
      if (known == before) return known;
    }
  }

  // NamedSizes relies on all of this.
  void check_names(const std::vector<std::string>& outputs) const {
    const auto check = [](const std::string& name, const ShapeAxis& axis, bool is_known) {
      if (is_known) return;
      fail(ErrorKind::kValue, "the shape of ", name, " has the axis ", axis.text,
           ", whose size nothing gives; use the names of int arguments and of required inputs");
    };
    size_t formulas = 0;
    for (const Input& input : inputs_) {
      const uint64_t known = names_given(&input);
      for (const ShapeAxis& axis : input.axes) {
        check(input.name, axis, (axis.root.names & ~known) == 0);
        formulas += axis.is_formula() ? 1 : 0;
      }
    }
    if (formulas > NamedSizes::kMostFormulas) {
      fail(ErrorKind::kValue, "the inputs have more than ", NamedSizes::kMostFormulas,
           " axes with arithmetic; use _ for some");
    }
    const uint64_t known = names_given(nullptr);
    for (const auto& [name, axes] : outputs_) {
      if (std::count(outputs.begin(), outputs.end(), name) == 0) {
        fail(ErrorKind::kValue, "`shapes` has ", name, ", which is no Tensor argument; name one");
      }
      for (const ShapeAxis& axis : axes) {
        const bool is_any = axis.root.names == 0 &&
                            (Names::is_group(axis) || axis.root.kind == ShapeTerm::Kind::kAny);
        check(name, axis, !is_any && (axis.root.names & ~known) == 0);
      }
    }
  }

  Names names_;
  std::vector<Input> inputs_;
  std::map<std::string, Axes> outputs_;
};

}  // namespace libtorch::detail
DLX_END_NAMESPACE
