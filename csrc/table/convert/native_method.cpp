#include "native_method.h"

#include <structmember.h>

#include <atomic>

#include "../torch/describe.h"

namespace torch_dlpack_ext::binding {
namespace {

NativeMethod& as_native(PyObject* self) { return *reinterpret_cast<NativeMethod*>(self); }

void destroy_method(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_ClearWeakRefs(self);
  Py_XDECREF(as_native(self).original);
  Py_XDECREF(as_native(self).attributes);
  Py_XDECREF(as_native(self).state);
  type->tp_free(self);
  Py_DECREF(type);
}

PyObject* bind_method(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  return instance == nullptr ? Py_NewRef(self) : PyMethod_New(self, instance);
}

PyObject* compare_method(PyObject* self, PyObject* other, int operation) {
  if (Py_TYPE(other) == Py_TYPE(self)) other = as_native(other).original;
  return PyObject_RichCompare(as_native(self).original, other, operation);
}

// Such as __code__ and __kwdefaults__, which `inspect` reads.
PyObject* get_attribute(PyObject* self, PyObject* name) {
  PyObject* value = PyObject_GenericGetAttr(self, name);
  if (value != nullptr || PyErr_ExceptionMatches(PyExc_AttributeError) == 0) return value;
  PyErr_Clear();
  return PyObject_GetAttr(as_native(self).original, name);
}

Py_hash_t hash_method(PyObject* self) { return PyObject_Hash(as_native(self).original); }

// Pickled by name, as a function is.
PyObject* reduce_method(PyObject* self, PyObject* /*unused*/) {
  return PyObject_GetAttrString(self, "__qualname__");
}

PyTypeObject* method_type(NativeMethod::Kind kind) {
  const bool binds = kind == NativeMethod::Kind::kMethod;
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(NativeMethod, call), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(NativeMethod, attributes), READONLY, nullptr},
      {"__weaklistoffset__", T_PYSSIZET, offsetof(NativeMethod, weak_references), READONLY,
       nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};
  static PyMethodDef methods[] = {{"__reduce__", reduce_method, METH_NOARGS, nullptr}, {}};
  static std::atomic<PyObject*> types[2];
  std::atomic<PyObject*>& type = types[binds ? 1 : 0];
  if (type.load() == nullptr) {
    PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(destroy_method)},
                           {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                           {Py_tp_getattro, reinterpret_cast<void*>(get_attribute)},
                           {Py_tp_richcompare, reinterpret_cast<void*>(compare_method)},
                           {Py_tp_hash, reinterpret_cast<void*>(hash_method)},
                           {Py_tp_members, members},
                           {Py_tp_getset, properties},
                           {Py_tp_methods, methods},
                           {binds ? Py_tp_descr_get : 0, reinterpret_cast<void*>(bind_method)},
                           {}};
    PyType_Spec spec{binds ? "torch_dlpack_ext.native_method" : "torch_dlpack_ext.native_function",
                     sizeof(NativeMethod), 0,
                     Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_IMMUTABLETYPE |
                         Py_TPFLAGS_DISALLOW_INSTANTIATION,
                     slots};
    if (binds) spec.flags |= Py_TPFLAGS_METHOD_DESCRIPTOR;
    type.store(dlx::python::checked(PyType_FromSpec(&spec)).release());
  }
  return reinterpret_cast<PyTypeObject*>(type.load());
}

DLX_NOINLINE bool has_torch_function(PyObject* tensor) {
  using dlx::python::checked;
  static std::atomic<PyObject*> test{nullptr};
  // Torch's test would use up the redispatch, which the original may still need.
  if (compat::skips_torch_function(0)) return false;
  if (test.load() == nullptr) {
    const auto core = checked(PyImport_ImportModule("torch._C"));
    test = checked(PyObject_GetAttrString(core.get(), "_has_torch_function_unary")).release();
  }
  return checked(PyObject_CallOneArg(test.load(), tensor)).get() == Py_True;
}

}  // namespace

dlx::python::Ref NativeMethod::create(Kind kind, vectorcallfunc call, PyObject* original,
                                      dlx::python::Ref state) {
  auto self = dlx::python::checked(PyType_GenericAlloc(method_type(kind), 0));
  as_native(self.get()).call = call;
  as_native(self.get()).original = Py_NewRef(original);
  as_native(self.get()).state = state.release();
  return self;
}

bool MethodCall::is_direct() const {
  if (count() == 0 || !is_tensor(args[0])) return false;
  const bool exact = reinterpret_cast<PyObject*>(Py_TYPE(args[0])) == THPVariableClass;
  return (exact && !at::impl::torch_function_mode_enabled()) || !has_torch_function(args[0]);
}

dlx::python::Ref MethodCall::answer(dlx::python::Ref result) {
  compat::end_torch_function_skip(0);
  return result;
}

}  // namespace torch_dlpack_ext::binding
