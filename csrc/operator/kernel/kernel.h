// A kernel, and how an operator's arguments become its own.
#pragma once

#include "../dispatcher_internals.h"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "../reader.h"
#include "../signature.h"
#include "outputs.h"
#include "shapes.h"
#include "variants.h"

namespace torch_dlpack_ext::op {

// How a result may share memory with an argument or with another result.
enum class Aliases : uint8_t { kAllowed, kNoCommonStorage, kNoCommonMemory };

// As a Callee, it takes the calls for which no variant has been loaded.
struct Kernel : Callee {
  // From a KernelSpec.
  explicit Kernel(const Reader& description);

  // `values` has one for each parameter, and `defaulted` is from Signature::find_defaulted().
  // Returns a checked result.
  dlx::python::Ref call(const Signature& signature, PyObject* const* values,
                        uint64_t defaulted) const;

  Aliases aliases;
  PyObject* check_result;  // raises for a result of the wrong form, and returns any other
  PyObject* refuse_alias;

 private:
  dlx::python::Ref call_with_shapes(const Shapes& shapes, const Signature& signature,
                                    PyObject* const* values, uint64_t defaulted) const;
  // `shapes` are those that were declared for outputs, as in PackedShapes.
  dlx::python::Ref call_with_outputs(const Callee& callee, const int64_t* shapes,
                                     const Signature& signature, PyObject* const* values,
                                     uint64_t defaulted) const;
  dlx::python::Ref call_callee(const Callee& callee, const int64_t* shapes,
                               const Signature& signature, PyObject* const* values,
                               uint64_t defaulted) const;
  dlx::python::Ref invoke(const Callee& callee, PyObject* const* arguments,
                          uint64_t defaulted) const;
  void translate_memory_error(const dlx::python::PythonError& error) const;
  dlx::python::Ref invoke_without_defaults(PyObject* const* arguments, uint64_t defaulted) const;

  std::vector<Output> outputs_;  // in the order in which they are returned
  std::optional<Shapes> shapes_;
  std::optional<Variants> variants_;  // only beside shapes_
  PyObject* translate_memory_error_;  // takes a MemoryError, and may raise another; NULL for none
  // For each argument of the kernel: the operator's parameter, or -1 for an output.
  std::vector<Py_ssize_t> sources_;
  size_t positional_;
  PyObject* keywords_;    // the names of the other arguments; NULL for none
  uint64_t omitted_ = 0;  // the parameters that it does not get while they are defaulted
};

}  // namespace torch_dlpack_ext::op
