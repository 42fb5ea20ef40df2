#include "conversions.h"

#include <dlx/python/arguments.h>
#include <dlx/python/capsule.h>
#include <dlx/python/guard.h>

#include "../torch/export.h"

namespace torch_dlpack_ext::binding {

PyObject* to_dlpack(PyObject* /*self*/, PyObject* const* args, Py_ssize_t count,
                    PyObject* keywords) {
  return py::guard([&] {
    static PyObject* const names[] = {py::intern("versioned"), py::intern("read_only")};
    PyObject* values[2] = {};
    py::read_keywords("to_dlpack", 1, args, count, keywords, names, values);
    const bool versioned = py::read_flag("versioned", values[0]).value_or(true);
    const bool read_only = py::read_flag("read_only", values[1]).value_or(false);
    if (read_only && !versioned) {
      refuse("a legacy capsule cannot be marked read-only; pass versioned=True");
    }
    const dlx::Format format = versioned ? dlx::Format::kVersioned : dlx::Format::kLegacy;
    const Access access = read_only ? Access::kRead : Access::kWrite;
    return py::to_capsule(export_tensor(args[0], access, format), format);
  });
}

}  // namespace torch_dlpack_ext::binding
