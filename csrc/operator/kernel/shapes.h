// An operator's declared shapes, held against the arguments of a call.
#pragma once

#include "../dispatcher_internals.h"

#include <c10/util/SmallVector.h>
#include <dlx/shape.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "../reader.h"

namespace torch_dlpack_ext::op {

// The shapes of several tensors in a row, each as its rank and then its sizes.
using PackedShapes = c10::SmallVector<int64_t, 32>;

// Whether the strides of a contiguous tensor fit in 64 bits. No size is negative.
bool has_strides(c10::IntArrayRef shape);

// An int argument's value.
int64_t as_int64(PyObject* value);

class Shapes {
 public:
  // From shapes.py's Shapes.
  explicit Shapes(const Reader& description);

  // `values` are the operator's arguments. Fills `sizes`, and adds the declared shape of each
  // output to `outputs`. Throws where the arguments do not fit.
  void match(PyObject* const* values, dlx::NamedSizes& sizes, PackedShapes& outputs) const;

 private:
  struct Operand {
    const char* name;
    size_t parameter;
    bool is_number;
    bool is_optional;
    bool has_group;
    size_t fixed;  // its axes beside the group
    std::vector<dlx::ShapeAxis> axes;
  };

  Operand read_operand(const Reader& description);
  dlx::ShapeAxis read_axis(const Reader& description);
  static void match_input(const Operand& input, PyObject* value, dlx::NamedSizes& sizes);
  static void add_output(const Operand& output, const dlx::NamedSizes& sizes, PackedShapes& shapes);

  const char* owner_;
  std::vector<Operand> inputs_;
  std::vector<Operand> outputs_;
  std::vector<std::unique_ptr<dlx::ShapeTerm[]>> terms_;  // the axes point into these
};

}  // namespace torch_dlpack_ext::op
