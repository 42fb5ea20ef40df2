#include "native_method.h"

#include <structmember.h>

#include <atomic>

#include "../torch/describe.h"

namespace torch_dlpack_ext::binding {
namespace {

NativeMethod& as_native(PyObject* self) { return *reinterpret_cast<NativeMethod*>(self); }

void destroy_method(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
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

Py_hash_t hash_method(PyObject* self) { return PyObject_Hash(as_native(self).original); }

// Pickled by name, as a function is.
PyObject* reduce_method(PyObject* self, PyObject* /*unused*/) {
  return PyObject_GetAttrString(as_native(self).original, "__qualname__");
}

PyTypeObject* method_type() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(NativeMethod, call), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(NativeMethod, attributes), READONLY, nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};
  static PyMethodDef methods[] = {{"__reduce__", reduce_method, METH_NOARGS, nullptr}, {}};
  static std::atomic<PyObject*> type{nullptr};
  if (type.load() == nullptr) {
    PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(destroy_method)},
                           {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                           {Py_tp_descr_get, reinterpret_cast<void*>(bind_method)},
                           {Py_tp_richcompare, reinterpret_cast<void*>(compare_method)},
                           {Py_tp_hash, reinterpret_cast<void*>(hash_method)},
                           {Py_tp_members, members},
                           {Py_tp_getset, properties},
                           {Py_tp_methods, methods},
                           {}};
    PyType_Spec spec{"torch_dlpack_ext.native_method", sizeof(NativeMethod), 0,
                     Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL |
                         Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE |
                         Py_TPFLAGS_DISALLOW_INSTANTIATION,
                     slots};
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

dlx::python::Ref NativeMethod::create(vectorcallfunc call, PyObject* original,
                                      dlx::python::Ref state) {
  auto self = dlx::python::checked(PyType_GenericAlloc(method_type(), 0));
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
