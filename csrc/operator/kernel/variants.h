// The kernels that a keyed LazyKernel has loaded so far, and picking one for a call.
#pragma once

#include "../dispatcher_internals.h"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "../reader.h"
#include "shapes.h"
#include "tvm_function.h"

namespace torch_dlpack_ext::op {

// What is called with a kernel's arguments.
struct Callee {
  explicit Callee(const Reader& description);

  PyObject* function;
  std::optional<TvmFunction> tvm;  // serves in place of `function` where it can
};

class Variants {
 public:
  // From a KernelSpec.
  Variants(const Reader& description, Shapes& shapes);

  // `values` are the operator's arguments. NULL where their key has not been loaded.
  const Callee* find(PyObject* const* values, const dlx::NamedSizes& sizes) const;

 private:
  static constexpr size_t kMostParts = 16;  // MOST_PARTS in lazy.py
  enum class Source : uint8_t { kDtype, kArgument, kSize };

  struct Part {
    Source source;
    Py_ssize_t index;  // of a parameter, or of a named size
  };
  struct Variant {
    int64_t key[kMostParts];
    Callee callee;
  };

  // The slot that has the key, or else the empty one where it belongs.
  size_t slot_of(const int64_t* key) const;

  // What stands in a key for an argument's value.
  int64_t number_of(PyObject* value) const;

  PyObject* texts_;  // a dict that numbers the strings in the loaded keys
  std::vector<Part> parts_;
  std::vector<Variant> loaded_;
  // A hash table of positions in `loaded_`, with -1 for none. At most half of it is in use.
  std::vector<int32_t> slots_;
};

}  // namespace torch_dlpack_ext::op
