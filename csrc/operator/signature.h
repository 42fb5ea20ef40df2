// An operator's schema, and binding a call's arguments to it.
#pragma once

#include "dispatcher_internals.h"

#include <ATen/core/function_schema.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "reader.h"
#include "values.h"

namespace torch_dlpack_ext::op {

// The dispatcher's own limit, so a set of parameters fits in a uint64_t.
inline constexpr size_t kMostParameters = 64;
// The most that a kernel takes, with its outputs. One with more is called by the dispatcher.
inline constexpr size_t kMostArguments = 128;

// A call's arguments, borrowed from the caller.
struct Given {
  PyObject* const* positional;
  size_t count;
  PyObject* const* names = nullptr;
  PyObject* const* named = nullptr;
  size_t named_count = 0;

  // From the arguments of a vectorcall.
  DLX_INLINE static Given from(PyObject* const* args, size_t count, PyObject* keywords) {
    if (keywords == nullptr) return {args, count};
    return {args, count, &PyTuple_GET_ITEM(keywords, 0), args + count,
            static_cast<size_t>(PyTuple_GET_SIZE(keywords))};
  }
};

struct Parameter {
  ValueType type;
  bool is_single_tensor;
  PyObject* name;
  PyObject* schema_default;  // NULL where there is none
  PyObject* filler;          // what a kernel gets in place of the default; NULL for an equal value
};

struct Signature {
  // `description` is a SignatureSpec, for the same schema.
  Signature(const c10::FunctionSchema& schema, const Reader& description);

  // The arguments in the order of the parameters, in the caller's array or in `room`. NULL where
  // they do not fit.
  DLX_INLINE PyObject* const* bind(const Given& given, PyObject** room) const {
    if (given.count == positional && given.count + given.named_count == parameters.size() &&
        (given.named_count == 0 || has_keywords_in_order(given))) {
      return given.positional;
    }
    return bind_by_name(given, room) ? room : nullptr;
  }

  // The same, but always in `values`, and with NULL for each that is left at its default.
  bool place(const Given& given, PyObject** values) const;

  // The parameters that the dispatcher would not pass to a Python kernel: those that equal their
  // defaults, unless a positional one follows that does not.
  DLX_NOINLINE uint64_t find_defaulted(PyObject* const* values) const;

  std::vector<Parameter> parameters;
  size_t positional = 0;
  PyObject* keywords;  // the names of the other parameters; NULL for none
  bool has_defaults = false;
  std::vector<size_t> mutated;
  std::vector<size_t> recorded;  // those of the mutated arguments that get a history
  std::vector<ValueType> results;

  // With out=, the caller's buffers for the outputs follow the operator's own parameters.
  size_t first_buffer = 0;
  PyObject* own_keywords;   // as `keywords`, without the buffers
  PyObject* check_buffers;  // takes all arguments, and raises where the buffers do not fit

 private:
  DLX_INLINE bool has_keywords_in_order(const Given& given) const {
    if (given.named != given.positional + given.count) return false;
    for (size_t at = 0; at < given.named_count; ++at) {
      if (given.names[at] != PyTuple_GET_ITEM(keywords, at)) return false;
    }
    return true;
  }

  DLX_NOINLINE bool bind_by_name(const Given& given, PyObject** values) const;
};

}  // namespace torch_dlpack_ext::op
