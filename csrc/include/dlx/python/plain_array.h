// Returning a tensor to a framework that has no table, through its from_dlpack.
#pragma once

#include "object.h"

#include <atomic>
#include <new>
#include <utility>

#include "../core/builder.h"
#include "../core/tensor.h"
#include "../core/view.h"
#include "lifetime.h"
#include "producer.h"
#include "protocol.h"

DLX_BEGIN_NAMESPACE
namespace python::detail {

// A Python object with nothing but a tensor and the DLPack protocol.
class PlainArray : public ProducerBase {
 public:
  static Ref create(Tensor tensor) {
    Ref self = checked(PyType_GenericAlloc(type(), 0));
    new (&tensor_of(self.get())) Tensor(std::move(tensor));
    return self;
  }

  static Tensor export_tensor(PyObject* self) {
    const View view = tensor_of(self).view();
    return Builder(KeepAlive(self), view.rank()).like(view).build();
  }

 private:
  struct Object {
    PyObject base;
    Tensor tensor;
  };

  static Tensor& tensor_of(PyObject* self) noexcept {
    return reinterpret_cast<Object*>(self)->tensor;
  }

  static void destroy(PyObject* self) noexcept {
    PyTypeObject* own_type = Py_TYPE(self);
    tensor_of(self).~Tensor();
    PyObject_Free(self);
    Py_DECREF(reinterpret_cast<PyObject*>(own_type));
  }

  // Not behind a static's guard, which could deadlock with the GIL. A race makes a spare type.
  static PyTypeObject* type() {
    static std::atomic<PyObject*> made{nullptr};
    static PyMethodDef methods[] = {
        dlpack_method<PlainArray>(), dlpack_device_method<PlainArray>(), {}};
    if (made.load() == nullptr) {
      PyType_Slot slots[] = {
          {Py_tp_dealloc, reinterpret_cast<void*>(destroy)}, {Py_tp_methods, methods}, {}};
      PyType_Spec spec{"dlx.Tensor", sizeof(Object), 0,
                       Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
      made.store(checked(PyType_FromSpec(&spec)).release());
    }
    return reinterpret_cast<PyTypeObject*>(made.load());
  }
};

// from_dlpack of the object's array namespace, else of the package that defines its type or a base.
inline Ref find_from_dlpack(PyObject* object) {
  if (const Ref get_namespace = optional_attribute(object, "__array_namespace__")) {
    return optional_attribute(checked(PyObject_CallNoArgs(get_namespace.get())).get(),
                              "from_dlpack");
  }
  for (PyTypeObject* type = Py_TYPE(object); type != nullptr; type = first_base(type)) {
    const Ref module = optional_attribute(reinterpret_cast<PyObject*>(type), "__module__");
    if (!module || !PyUnicode_Check(module.get())) continue;
    const Ref parts = checked(PyObject_CallMethod(module.get(), "partition", "s", "."));
    const Ref package = Ref::steal(PyImport_GetModule(detail::tuple_item(parts.get(), 0)));
    // A script's own from_dlpack is whichever one it imported.
    if (!package || !optional_attribute(package.get(), "__path__")) continue;
    if (Ref found = optional_attribute(package.get(), "from_dlpack")) return found;
  }
  return {};
}

// An array of `like`'s framework; the array itself where that has no from_dlpack.
inline Ref deliver(Tensor tensor, PyObject* like) {
  Ref array = PlainArray::create(std::move(tensor));
  const Ref from_dlpack = find_from_dlpack(like);
  return from_dlpack
             ? checked(PyObject_CallFunctionObjArgs(from_dlpack.get(), array.get(), nullptr))
             : array;
}

}  // namespace python::detail
DLX_END_NAMESPACE
