// The boxed route: we convert a call's arguments, and the dispatcher does all the rest.
//
// Only plain values are converted here. For any other, nothing has run, and torch's own call
// follows, with its own conversions and its own errors.
#pragma once

#include "../dispatcher_internals.h"

#include <ATen/core/stack.h>

#include "../signature.h"
#include "call_state.h"
#include "decide.h"
#include "route.h"

namespace torch_dlpack_ext::op {

// Needs the GIL.
class BoxedCall {
 public:
  explicit BoxedCall(const Route& route)
      : route_(route), numbers_(route.takes_numbers_as_tensors) {}

  // Converts the arguments, which a program cannot notice.
  Decision decide(const Given& given);

  // After decide() has said kBoxed. Releases the GIL, and raises what torch's own call would.
  dlx::python::Ref run();

 private:
  bool push(const Parameter& parameter, const c10::Argument& argument, PyObject* value);
  bool push_list(const ValueType& type, PyObject* value);
  template <class Items>
  bool push_item(const ValueType& type, PyObject* value, Items& items);

  const Route& route_;
  const NestedCall nested_;
  // Torch holds this for the whole call, so it also applies to what a dispatch mode returns.
  torch::jit::ToIValueAllowNumbersAsTensors numbers_;
  torch::jit::Stack stack_;
  const char* reason_ = "value";
};

// Gives an operator without results a C++ kernel that does nothing. `overload` is its OpOverload.
// Errors of the boxed route are raised through it, and the profile times it.
void set_idle_operator(const c10::OperatorHandle& handle, PyObject* overload);

}  // namespace torch_dlpack_ext::op
