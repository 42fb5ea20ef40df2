// Calls a Python function of ours from inside a user's call, which may be in a compiled function.
#pragma once

#include <dlx/python/object.h>

namespace torch_dlpack_ext {

// Dynamo would compile each frame, and count it against the program's limits. Needs the GIL.
DLX_COLD inline dlx::python::Ref call_untraced(PyObject* function, PyObject* argument = nullptr) {
  using dlx::python::checked;
  auto set_hook = checked(PyImport_ImportModule("torch._C"));
  for (const char* name : {"_dynamo", "eval_frame", "set_eval_frame"}) {
    set_hook = checked(PyObject_GetAttrString(set_hook.get(), name));
  }
  const auto before = checked(PyObject_CallOneArg(set_hook.get(), Py_None));
  try {
    auto result = checked(PyObject_CallFunctionObjArgs(function, argument, nullptr));
    checked(PyObject_CallOneArg(set_hook.get(), before.get()));
    return result;
  } catch (const dlx::python::PythonError&) {
    checked(PyObject_CallOneArg(set_hook.get(), before.get()));
    throw;
  }
}

}  // namespace torch_dlpack_ext
