// An operator's call without the dispatcher.
#pragma once

#include "../torch/compat.h"

#include <cstddef>
#include <optional>

#include <dlx/python/object.h>

#include "dispatch_table.h"
#include "signature.h"
#include "tvm_ffi_call.h"

namespace torch_dlpack_ext::op {

// Never changes, so calls on other threads may outlast a new registration. All needs the GIL.
class DirectRoute {
 public:
  // From _operator/definition.py's Route.
  explicit DirectRoute(PyObject* description);

  // Empty, with nothing done, where the call must take the registered route.
  dlx::python::Ref call(PyObject* const* args, size_t count, PyObject* keywords) const;

  // Whether nobody has registered another kernel since this was made.
  bool is_current() const;

 private:
  struct Backend {
    WatchedKernels watched;
    dlx::python::Ref function;
    std::optional<NativeFunction> native;
  };

  dlx::python::Ref run(const Backend& backend, PyObject* const* values, int gpu) const;
  dlx::python::Ref run_with_outputs(const Backend& backend, PyObject* const* values, int gpu) const;
  dlx::python::Ref check_result(const dlx::python::Ref& result, PyObject* const* values) const;

  Signature signature_;
  std::optional<Backend> cpu_;
  std::optional<Backend> cuda_;
  // Takes a result and the arguments, and lets torch convert or refuse that result.
  dlx::python::Ref replay_;
  // Whether the kernel of a mutating operator runs with version counting off, as on this torch's
  // registered route.
  bool hides_inner_writes_;
};

}  // namespace torch_dlpack_ext::op
