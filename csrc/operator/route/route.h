// All that a call of one operator needs, read once from a RouteSpec.
//
// A Route never changes. When the dispatcher's entries do, the Python half makes another, and calls
// that are running keep the old one alive. All here needs the GIL.
#pragma once

#include "../dispatcher_internals.h"

#include <optional>
#include <vector>

#include "../kernel/kernel.h"
#include "../reader.h"
#include "../signature.h"
#include "dispatch_table.h"

namespace torch_dlpack_ext::op {

// What the operator's registrations do around its kernel. rules.py explains each.
struct Rules {
  explicit Rules(const Reader& description);

  bool knows_autograd;
  bool passes_gradients_through;
  bool runs_below_autograd;
  bool runs_without_grad_mode;
  bool knows_versions;
  bool bumps_versions;
  bool bumps_inference_tensors;
  bool hides_inner_writes;
};

// From a RecorderSpec.
struct Recorder {
  explicit Recorder(const Reader& description);

  PyObject* apply;        // of an autograd.Function whose forward is ours; NULL where there is none
  PyObject* record;       // serves every call
  PyObject* check_saved;  // takes the context, the arguments and the result
  PyObject* state;        // a dict that holds the next two
  PyObject* backward_key;
  PyObject* setup_key;
};

// Python state that the choice of a kernel rests on: a dict's value, or whether a set has a member.
struct Assumption {
  bool holds() const;

  PyObject* container;
  PyObject* key;
  PyObject* expected;
};

// What a call needs when its tensors are on one given backend.
struct Lane {
  Lane(const c10::OperatorHandle& handle, c10::BackendComponent backend, const Reader& spec);

  DLX_INLINE bool is_current() const {
    for (const Assumption& assumption : assumptions) {
      if (!assumption.holds()) return false;
    }
    return watched.are_unchanged();
  }

  WatchedKernels watched;
  Reader description;
  Rules rules;
  bool is_boxed;
  std::vector<Assumption> assumptions;
  std::optional<Kernel> kernel;  // empty where only the dispatcher can call it
  std::optional<Recorder> recorder;
};

struct Route {
  Route(const c10::OperatorHandle& handle, const Reader& spec);

  Liveness is_alive;
  c10::OperatorHandle handle;  // only while it is alive
  c10::FunctionSchema schema;
  Signature signature;
  Lane cpu;
  Lane cuda;
  bool is_only_boxed;
  bool takes_numbers_as_tensors;
  PyObject* renew;  // makes and attaches this one's successor
};

// Throws where the dispatcher has no operator of the description's name.
c10::OperatorHandle find_operator(const Reader& description);

}  // namespace torch_dlpack_ext::op
