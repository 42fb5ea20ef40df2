// A C function that stands in for a method or a function of torch's.
#pragma once

#include <dlx/python/guard.h>

#include <cstddef>
#include <cstdint>
#include <vector>

namespace torch_dlpack_ext::binding {

// Equal to its original, with the same hash: torch keeps sets and dicts of its own methods, and
// looks up in them whatever Tensor has now. Its __dict__ takes the original's name and doc,
// and the original answers for any other attribute.
struct NativeMethod {
  PyObject base;
  vectorcallfunc call;
  PyObject* original;
  PyObject* attributes;
  PyObject* weak_references;
  PyObject* state;  // whatever `call` needs

  // In a class, a method binds to the instance and a function does not.
  enum class Kind : uint8_t { kMethod, kFunction };
  static dlx::python::Ref create(Kind kind, vectorcallfunc call, PyObject* original,
                                 dlx::python::Ref state);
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

  // With changed arguments().
  dlx::python::Ref original(const std::vector<PyObject*>& changed) const {
    return dlx::python::checked(
        PyObject_Vectorcall(method.original, changed.data(), count(), keywords));
  }

  // Whether the first argument is a tensor that no __torch_function__ would see.
  bool is_direct() const;

  // To be called when the original was not: it would have used up a pending redispatch.
  static dlx::python::Ref answer(dlx::python::Ref result);
};

// The `call` of a NativeMethod.
template <dlx::python::Ref (*kBody)(const MethodCall&)>
PyObject* guarded(PyObject* method, PyObject* const* args, size_t count, PyObject* keywords) {
  return dlx::python::guard(
      [&] { return kBody({*reinterpret_cast<NativeMethod*>(method), args, count, keywords}); });
}

}  // namespace torch_dlpack_ext::binding
