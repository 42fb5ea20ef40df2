// An operator's declared shapes, held against the Python arguments of a call.
#pragma once

#include "../dispatcher_internals.h"

#include <c10/util/SmallVector.h>
#include <dlx/shapes/declared_shapes.h>

#include <cstddef>
#include <cstdint>

#include "../reader.h"
#include "../values.h"

namespace torch_dlpack_ext::op {

// The shapes of several tensors in a row, each as its rank and then its sizes.
using PackedShapes = c10::SmallVector<int64_t, 32>;

class Shapes {
 public:
  // From a ShapesSpec.
  explicit Shapes(const Reader& description) : owner_(description.text("owner")) {
    description.for_each("inputs", [&](const Reader& it) {
      declared_.add_input(it.text("name"), it.text("text"), it.number("parameter"),
                          it.flag("is_optional"));
    });
    description.for_each("outputs", [&](const Reader& it) {
      declared_.add_output(it.text("name"), it.text("text"));
    });
    declared_.check();
  }

  int number_of(const char* name) { return declared_.number_of(name); }

  // `values` are the operator's arguments. Fills `sizes`, and adds the declared shape of each
  // output to `outputs`. Throws where the arguments do not fit.
  DLX_INLINE void match(PyObject* const* values, dlx::NamedSizes& sizes,
                        PackedShapes& outputs) const {
    try {
      declared_.match(Arguments{values}, sizes);
      for (size_t output = 0; output < declared_.output_count(); ++output) {
        const size_t rank_at = outputs.size();
        outputs.push_back(0);
        declared_.append_shape(output, sizes, outputs);
        outputs[rank_at] = static_cast<int64_t>(outputs.size() - rank_at - 1);
      }
    } catch (const dlx::Error& error) {
      dlx::fail(error.kind(), owner_, "(): ", error.what());
    }
  }

 private:
  struct Arguments {
    DLX_INLINE bool is_none(size_t at) const { return values[at] == Py_None; }
    DLX_INLINE bool is_number(size_t at) const { return PyLong_Check(values[at]); }
    DLX_INLINE int64_t number(size_t at) const { return as_int64(values[at]); }
    DLX_INLINE dlx::Extents shape(size_t at) const {
      const auto& extents = *unwrap(values[at]).unsafeGetTensorImpl().*Fields::kExtents;
      return {extents.sizes_data(), extents.size()};
    }

    PyObject* const* values;
  };

  const char* owner_;
  dlx::DeclaredShapes declared_;
};

}  // namespace torch_dlpack_ext::op
