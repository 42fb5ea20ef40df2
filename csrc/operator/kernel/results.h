// Holding a kernel's result against the schema.
#pragma once

#include "../dispatcher_internals.h"

#include <cstddef>

#include "../signature.h"
#include "kernel.h"

namespace torch_dlpack_ext::op {

// From a first byte to the end of the last.
struct Addresses {
  uintptr_t begin;
  uintptr_t end;

  DLX_INLINE bool meet(Addresses other) const { return begin < other.end && other.begin < end; }
};

DLX_INLINE Addresses addresses_of(c10::StorageImpl& storage) {
  const auto begin = reinterpret_cast<uintptr_t>(memory_of(storage).get());
  return {begin, begin + storage.nbytes()};
}

// The result as the dispatcher would return it. Throws where the kernel's rules refuse it.
// `values` are the operator's arguments.
DLX_NOINLINE dlx::python::Ref finish_result(const Kernel& kernel, const Signature& signature,
                                            const dlx::python::Ref& result,
                                            PyObject* const* values);

// Whether a tensor among `results` shares memory with an argument or with another of them. Each
// value may be a list.
bool has_alias(c10::ArrayRef<PyObject*> results, c10::ArrayRef<PyObject*> arguments, Aliases rule);

}  // namespace torch_dlpack_ext::op
