// The objects of torch's Python half that a decision needs. torch_internals.py finds them.
#pragma once

#include "dispatcher_internals.h"

#include "reader.h"

namespace torch_dlpack_ext::op {

// Set once, before the first route is made, and never freed.
struct TorchNames {
  static inline PyObject* size_type = nullptr;
  static inline PyObject* parameter_type = nullptr;
  static inline PyObject* device_mode_type = nullptr;
  static inline PyObject* torch_function_name = nullptr;
  static inline PyObject* no_torch_function = nullptr;
  static inline PyObject* get_frame_callback = nullptr;  // NULL where Dynamo cannot be asked

  static void read(PyObject* description) {
    const Reader names(description, dlx::python::checked(PyList_New(0)).release());
    size_type = names.object("size_type");
    parameter_type = names.object("parameter_type");
    device_mode_type = names.object("device_mode_type");
    torch_function_name = dlx::python::intern("__torch_function__");
    no_torch_function = names.object("no_torch_function");
    get_frame_callback = names.optional("get_frame_callback");
  }
};

DLX_INLINE bool has_type(PyObject* object, PyObject* type) noexcept {
  return reinterpret_cast<PyObject*>(Py_TYPE(object)) == type;
}

// Whether Dynamo would compile the frame of a Python kernel. Dynamo may keep its hook in the
// interpreter while it is switched off, as it is inside a compiled graph.
DLX_INLINE bool is_frame_evaluation_hooked() {
  static PyInterpreterState* const interpreter = PyInterpreterState_Main();
  return DLX_UNLIKELY(_PyInterpreterState_GetEvalFrameFunc(interpreter) !=
                      _PyEval_EvalFrameDefault) &&
         (TorchNames::get_frame_callback == nullptr ||
          dlx::python::checked(PyObject_CallNoArgs(TorchNames::get_frame_callback)).get() !=
              Py_None);
}

}  // namespace torch_dlpack_ext::op
