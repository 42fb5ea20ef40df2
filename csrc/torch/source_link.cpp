#include "source_link.h"

#include <utility>

#include "describe.h"
#include "torch_function.h"

namespace torch_dlpack_ext {
namespace {

namespace py = dlx::python;

bool has_weak_callback(PyObject* object) {
  const auto module = py::checked(PyImport_ImportModule("_weakref"));
  const auto all = py::checked(PyObject_CallMethod(module.get(), "getweakrefs", "(O)", object));
  for (Py_ssize_t at = 0; at < PyList_GET_SIZE(all.get()); ++at) {
    PyObject* reference = PyList_GET_ITEM(all.get(), at);
    if (!PyWeakref_CheckRef(reference) ||
        py::checked(PyObject_GetAttrString(reference, "__callback__")).get() != Py_None) {
      return true;
    }
  }
  return false;
}

}  // namespace

void delete_link(void* hold) { delete static_cast<StorageHold*>(hold); }

bool may_carry_owner(PyObject* tensor) {
  const auto* plain = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  if (Py_TYPE(tensor)->tp_finalize != plain->tp_finalize ||
      Py_TYPE(tensor)->tp_basicsize != plain->tp_basicsize ||
      PyDict_Size(py::checked(PyObject_GenericGetDict(tensor, nullptr)).get()) != 0 ||
      has_weak_callback(tensor)) {
    return true;
  }
  if (!unwrap(tensor).is_view()) return false;
  const NoTorchFunction unseen;
  const auto base = py::checked(PyObject_GetAttrString(tensor, "_base"));
  return is_tensor(base.get()) && may_carry_owner(base.get());
}

StoragePtr storage_for_result(const StorageHold& hold) {
  const auto source = py::Ref::share(hold.source()->tensor);
  if (!source || !(is_in_backward() || may_carry_owner(source.get()))) return hold.storage();
  const c10::StorageImpl& original = *hold.storage();
  void* data = const_cast<void*>(original.data());
  auto* link = new StorageHold(hold.storage(), source.get());
  c10::DataPtr memory(data, link, delete_link, original.device());
  auto storage = c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(),
                                                       original.sym_nbytes(), std::move(memory),
                                                       /*allocator=*/nullptr, /*resizable=*/false);
  link->source()->holder.emplace(storage);
  return storage;
}

}  // namespace torch_dlpack_ext
