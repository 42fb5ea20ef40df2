#include "shapes.h"

#include <c10/util/safe_numerics.h>

#include <algorithm>

#include "../values.h"

namespace torch_dlpack_ext::op {

DLX_INLINE bool has_strides(c10::IntArrayRef shape) {
  int64_t reach = 1;
  bool fits = true;
  for (const int64_t size : shape) {
    fits &= !c10::mul_overflows(reach, std::max<int64_t>(size, 1), &reach);
  }
  return fits;
}

DLX_INLINE int64_t as_int64(PyObject* value) {
  const int64_t number = PyLong_AsLongLong(value);
  if (DLX_UNLIKELY(number == -1 && PyErr_Occurred() != nullptr)) throw dlx::python::PythonError();
  return number;
}

Shapes::Shapes(const Reader& description) : owner_(description.text("owner")) {
  description.for_each("inputs", [&](const Reader& it) { inputs_.push_back(read_operand(it)); });
  description.for_each("outputs", [&](const Reader& it) { outputs_.push_back(read_operand(it)); });
}

Shapes::Operand Shapes::read_operand(const Reader& description) {
  Operand operand{description.text("name"),
                  static_cast<size_t>(description.number("parameter")),
                  description.flag("is_number"),
                  description.flag("is_optional"),
                  false,
                  0,
                  {}};
  description.for_each("axes", [&](const Reader& axis) {
    operand.axes.push_back(read_axis(axis));
    operand.has_group |= operand.axes.back().root.kind == dlx::ShapeTerm::Kind::kGroup;
  });
  operand.fixed = operand.axes.size() - (operand.has_group ? 1 : 0);
  return operand;
}

dlx::ShapeAxis Shapes::read_axis(const Reader& description) {
  using Term = dlx::ShapeTerm;
  const Py_ssize_t count = PyTuple_GET_SIZE(description.tuple("terms"));
  Term* terms = terms_.emplace_back(std::make_unique<Term[]>(count)).get();
  Term* end = terms;
  description.for_each("terms", [&](const Reader& term) {
    const auto kind = static_cast<Term::Kind>(term.number("kind"));
    *end++ = kind < Term::Kind::kAdd
                 ? Term::leaf(kind, term.number("value"))
                 : Term::join(kind, terms, static_cast<int>(term.number("left")),
                              static_cast<int>(term.number("right")));
  });
  return {terms[count - 1], terms, description.text("text")};
}

DLX_INLINE void Shapes::match_input(const Operand& input, PyObject* value, dlx::NamedSizes& sizes) {
  if (DLX_UNLIKELY(value == Py_None)) {
    if (input.is_optional) return;
    dlx::fail(dlx::ErrorKind::kType, input.name, " is None, but is not optional; pass a value");
  }
  if (input.is_number) return sizes.match_number(input.axes[0], as_int64(value), input.name);
  const auto& extents = *unwrap(value).unsafeGetTensorImpl().*Fields::kExtents;
  const dlx::Extents shape(extents.sizes_data(), extents.size());
  dlx::NamedSizes::check_rank(shape, input.fixed, input.has_group, input.name);
  int32_t at = 0;
  for (const dlx::ShapeAxis& axis : input.axes) {
    if (axis.root.kind == dlx::ShapeTerm::Kind::kGroup) {
      const size_t count = shape.size() - input.fixed;
      sizes.match_group(axis, {shape.data() + at, count}, {input.name, at});
      at += static_cast<int32_t>(count);
    } else {
      sizes.match(axis, shape[at], {input.name, at});
      ++at;
    }
  }
}

DLX_INLINE void Shapes::add_output(const Operand& output, const dlx::NamedSizes& sizes,
                                   PackedShapes& shapes) {
  shapes.push_back(0);
  const size_t first = shapes.size();
  for (const dlx::ShapeAxis& axis : output.axes) {
    if (axis.root.kind == dlx::ShapeTerm::Kind::kGroup) {
      for (const int64_t size : sizes.group(axis)) shapes.push_back(size);
    } else {
      const auto at = static_cast<int32_t>(shapes.size() - first);
      shapes.push_back(sizes.size_of(axis, {output.name, at}));
    }
  }
  const size_t rank = shapes.size() - first;
  shapes[first - 1] = static_cast<int64_t>(rank);
  if (DLX_UNLIKELY(!has_strides({shapes.data() + first, rank}))) {
    dlx::fail(dlx::ErrorKind::kValue, output.name, " would have shape ",
              dlx::to_string(dlx::Extents(shapes.data() + first, rank)),
              ", which overflows 64 bits; pass other sizes");
  }
}

DLX_INLINE void Shapes::match(PyObject* const* values, dlx::NamedSizes& sizes,
                              PackedShapes& outputs) const {
  try {
    for (const Operand& input : inputs_) match_input(input, values[input.parameter], sizes);
    sizes.solve();
    for (const Operand& output : outputs_) add_output(output, sizes, outputs);
  } catch (const dlx::Error& error) {
    dlx::fail(error.kind(), owner_, "(): ", error.what());
  }
}

}  // namespace torch_dlpack_ext::op
