// The shapes that an operator declares as text, held against the arguments of a call.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shape.h"
#include "shape_names.h"

DLX_BEGIN_NAMESPACE

// Whether the strides of a contiguous tensor fit in 64 bits. No size is negative.
DLX_INLINE bool has_strides(Extents shape) noexcept {
  int64_t reach = 1;
  for (const int64_t size : shape) {
    if (DLX_UNLIKELY((size | reach) >> 31 != 0 && size > INT64_MAX / reach)) return false;
    reach *= size > 1 ? size : 1;
  }
  return true;
}

// Add all inputs and outputs, and call check() once. Any thread may then match calls.
class DeclaredShapes {
 public:
  // `position` is the argument's among the operator's. An int argument has its name for a shape.
  void add_input(std::string name, std::string_view shape, size_t position, bool is_optional) {
    inputs_.push_back({std::move(name), names_.parse(shape), position, is_optional});
  }

  // Outputs are numbered in the order in which they are added.
  void add_output(std::string name, std::string_view shape) {
    outputs_.push_back({std::move(name), names_.parse(shape), 0, false});
  }

  // Whether a shape has the size of that name.
  bool has_name(const std::string& name) const { return names_.has(name); }

  // Where NamedSizes keeps the size of that name.
  int number_of(const std::string& name) { return names_.number_of(name); }

  // Throws unless any arguments that have their ranks settle every name.
  void check() const {
    const auto check_axis = [](const Operand& operand, const ShapeAxis& axis, bool is_known) {
      if (is_known) return;
      fail(ErrorKind::kValue, "the shape of ", operand.name, " has the axis ", axis.text,
           ", whose size nothing gives; use the names of int arguments and of required inputs");
    };
    size_t formulas = 0;
    for (const Operand& input : inputs_) {
      const uint64_t known = names_given(&input);
      for (const ShapeAxis& axis : input.axes) {
        check_axis(input, axis, (axis.root.names & ~known) == 0);
        formulas += axis.is_formula() ? 1 : 0;
      }
    }
    if (formulas > NamedSizes::kMostFormulas) {
      fail(ErrorKind::kValue, "the inputs have more than ", NamedSizes::kMostFormulas,
           " axes with arithmetic; use _ for some");
    }
    const uint64_t known = names_given(nullptr);
    for (const Operand& output : outputs_) {
      for (const ShapeAxis& axis : output.axes) {
        const bool is_any = axis.root.names == 0 &&
                            (Names::is_group(axis) || axis.root.kind == ShapeTerm::Kind::kAny);
        check_axis(output, axis, !is_any && (axis.root.names & ~known) == 0);
      }
    }
  }

  // Fills `sizes`, or throws. For a position, `arguments` has `is_none()`, `is_number()`,
  // `number()`, and `shape()`, whose result must outlive `sizes`.
  template <class Arguments>
  DLX_INLINE void match(const Arguments& arguments, NamedSizes& sizes) const {
    for (const Operand& input : inputs_) {
      const char* name = input.name.c_str();
      if (DLX_UNLIKELY(arguments.is_none(input.position))) {
        if (input.is_optional) continue;
        fail(ErrorKind::kType, name, " is None, but is not optional; pass a value");
      }
      if (arguments.is_number(input.position)) {
        sizes.match_number(input.axes[0], arguments.number(input.position), name);
      } else {
        match_shape(input, arguments.shape(input.position), sizes);
      }
    }
    sizes.solve();
  }

  // Appends the sizes of an output to a vector of int64_t.
  template <class Sizes>
  DLX_INLINE void append_shape(size_t output, const NamedSizes& sizes, Sizes& shape) const {
    const char* name = outputs_[output].name.c_str();
    const size_t first = shape.size();
    for (const ShapeAxis& axis : outputs_[output].axes) {
      if (Names::is_group(axis)) {
        for (const int64_t size : sizes.group(axis)) shape.push_back(size);
      } else {
        shape.push_back(sizes.size_of(axis, {name, static_cast<int32_t>(shape.size() - first)}));
      }
    }
    const Extents added(shape.data() + first, shape.size() - first);
    if (DLX_UNLIKELY(!has_strides(added))) {
      fail(ErrorKind::kValue, name, " would have shape ", to_string(added),
           ", which overflows 64 bits; pass other sizes");
    }
  }

  // How many have been added.
  size_t output_count() const noexcept { return outputs_.size(); }

 private:
  using Names = detail::ShapeNames;

  struct Operand {
    std::string name;
    std::vector<ShapeAxis> axes;
    size_t position;
    bool is_optional;
    bool has_group = std::any_of(axes.begin(), axes.end(), Names::is_group);
    size_t fixed = axes.size() - (has_group ? 1 : 0);  // its axes beside the group
  };

  DLX_INLINE static void match_shape(const Operand& input, Extents shape, NamedSizes& sizes) {
    const char* name = input.name.c_str();
    NamedSizes::check_rank(shape, input.fixed, input.has_group, name);
    int32_t at = 0;
    for (const ShapeAxis& axis : input.axes) {
      if (Names::is_group(axis)) {
        sizes.match_group(axis, {shape.data() + at, shape.size() - input.fixed}, {name, at});
        at += static_cast<int32_t>(shape.size() - input.fixed);
      } else {
        sizes.match(axis, shape[at], {name, at});
        ++at;
      }
    }
  }

  // The names that the required inputs give, together with the input `also`.
  uint64_t names_given(const Operand* also) const {
    for (uint64_t known = 0;;) {
      const uint64_t before = known;
      for (const Operand& input : inputs_) {
        if (input.is_optional && &input != also) continue;
        for (const ShapeAxis& axis : input.axes) {
          if (axis.root.is_settled_by(known)) known |= axis.root.names;
        }
      }
      if (known == before) return known;
    }
  }

  Names names_;
  std::vector<Operand> inputs_;
  std::vector<Operand> outputs_;
};

DLX_END_NAMESPACE
