// Carries out a decision. A call runs once, and only goes forward.
#pragma once

#include "../dispatcher_internals.h"

#include "call_state.h"
#include "decide.h"

namespace torch_dlpack_ext::op {

// `kind` is not kRegistered. Needs the GIL.
dlx::python::Ref run(Call& call, RouteKind kind);

// The part of it that lies below autograd.
DLX_NOINLINE dlx::python::Ref run_kernel_of(Call& call);

}  // namespace torch_dlpack_ext::op
