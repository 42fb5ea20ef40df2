// Holding a kernel's result against the schema.
#pragma once

#include "../dispatcher_internals.h"

#include "../signature.h"
#include "kernel.h"

namespace torch_dlpack_ext::op {

// The result as the dispatcher would return it. Throws where the kernel's rules refuse it.
// `values` are the operator's arguments.
DLX_NOINLINE dlx::python::Ref finish_result(const Kernel& kernel, const Signature& signature,
                                            const dlx::python::Ref& result,
                                            PyObject* const* values);

// Whether a tensor among `results` shares memory with an argument or with another of them. Each
// value may be a list.
bool has_alias(c10::ArrayRef<PyObject*> results, c10::ArrayRef<PyObject*> arguments, Aliases rule);

}  // namespace torch_dlpack_ext::op
