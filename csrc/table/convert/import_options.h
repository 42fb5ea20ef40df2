// from_dlpack, step 1 of 4: its arguments.
#pragma once

#include "../torch/internals.h"

#include <cstddef>
#include <optional>
#include <string>

#include <dlx/core/requirements.h>

namespace torch_dlpack_ext::binding {

struct ImportOptions {
  PyObject* source = nullptr;  // borrowed
  std::optional<c10::Device> device;
  std::optional<bool> copy;
  size_t alignment = 0;
  dlx::Requirements requirements;
};

// Refuses what copy=False forbids. `need` is the start of a sentence that ends "needs a copy".
[[noreturn]] DLX_COLD void refuse_copy(const std::string& need);

DLX_NOINLINE ImportOptions read_options(PyObject* const* args, Py_ssize_t count,
                                        PyObject* keywords);

}  // namespace torch_dlpack_ext::binding
