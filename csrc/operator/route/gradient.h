// The gradient route: a native forward under torch's own node for Python functions.
//
// The call waits in NestedCall::awaiting_forward() while autograd.Function.apply makes the node,
// and the forward takes it from there. So the Function needs no argument of ours, which every
// backward would have to hide again.
#pragma once

#include "../dispatcher_internals.h"

#include "call_state.h"

namespace torch_dlpack_ext::op {

DLX_NOINLINE dlx::python::Ref run_with_gradient(Call& call);

// The forward of the autograd.Function that Recorder::apply belongs to.
dlx::python::Ref run_forward(PyObject* context);

// What Recorder::record calls for the kernel's result.
dlx::python::Ref run_recorded_kernel();

}  // namespace torch_dlpack_ext::op
