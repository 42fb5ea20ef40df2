// A C function that stands in for one of torch.Tensor's Python methods.
#pragma once

#include <dlx/python/object.h>

#include <cstddef>
#include <vector>

namespace torch_dlpack_ext::binding {

// Equal to its original, with the same hash: torch keeps sets and dicts of its own methods, and
// looks up in them whatever Tensor has now. Its __dict__ takes the original's name and doc.
struct NativeMethod {
  PyObject base;
  vectorcallfunc call;
  PyObject* original;
  PyObject* attributes;
  PyObject* state;  // whatever `call` needs

  static dlx::python::Ref create(vectorcallfunc call, PyObject* original, dlx::python::Ref state);
};

// One call of a NativeMethod, with the tensor as the first argument.
struct MethodCall {
  const NativeMethod& method;
  PyObject* const* args;
  size_t flagged_count;
  PyObject* keywords;

  Py_ssize_t count() const noexcept { return PyVectorcall_NARGS(flagged_count); }

  // Borrowed; the keywords' values come last.
  std::vector<PyObject*> arguments() const {
    return {args, args + count() + (keywords != nullptr ? PyTuple_GET_SIZE(keywords) : 0)};
  }

  dlx::python::Ref original() const {
    return dlx::python::checked(
        PyObject_Vectorcall(method.original, args, flagged_count, keywords));
  }

  // Whether the first argument is a tensor that no __torch_function__ would see.
  bool is_direct() const;

  // To be called when the original was not: it would have used up a pending redispatch.
  static dlx::python::Ref answer(dlx::python::Ref result);
};

}  // namespace torch_dlpack_ext::binding
