// A minimal array type that publishes an exchange table and speaks __dlpack__.
#include <dlx/python.h>

#include <new>
#include <numeric>
#include <utility>
#include <vector>

namespace {

namespace py = dlx::python;

struct Array {
  PyObject base;
  dlx::Tensor tensor;
};

PyTypeObject* array_type = nullptr;

dlx::Tensor& tensor_of(PyObject* object) noexcept {
  return reinterpret_cast<Array*>(object)->tensor;
}

py::Ref new_array(PyTypeObject* type, dlx::Tensor tensor) {
  py::Ref array = py::checked(PyType_GenericAlloc(type, 0));
  new (&tensor_of(array.get())) dlx::Tensor(std::move(tensor));
  return array;
}

dlx::Tensor count_up(int64_t rows, int64_t columns) {
  dlx::Builder builder(std::vector<float>(rows * columns), 2);
  std::vector<float>& values = builder.owner();
  std::iota(values.begin(), values.end(), 0.0F);
  return builder.data(values.data()).shape({rows, columns}).build();
}

struct Producer : py::ProducerBase {
  static dlx::Tensor export_tensor(PyObject* object) {
    if (!PyObject_TypeCheck(object, array_type)) dlx::fail(dlx::ErrorKind::kType, "not an Array");
    const dlx::View view = tensor_of(object).view();
    return dlx::Builder(py::KeepAlive(object), view.rank()).like(view).build();
  }
  static py::Ref wrap(const dlx::View& view) {
    dlx::Requirements().dtype<float>().device(kDLCPU).check(view);
    return new_array(array_type, {});
  }
  static void adopt(PyObject* object, dlx::Tensor tensor) noexcept {
    tensor_of(object) = std::move(tensor);
  }
};

PyObject* construct(PyTypeObject* type, PyObject* args, PyObject* /*keywords*/) {
  int rows = 0;
  int columns = 0;
  if (PyArg_ParseTuple(args, "ii", &rows, &columns) == 0) return nullptr;
  return py::guard([&] {
    if (rows < 0 || columns < 0) dlx::fail(dlx::ErrorKind::kValue, "sizes may not be negative");
    return new_array(type, count_up(rows, columns));
  });
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  tensor_of(self).~Tensor();
  reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(reinterpret_cast<PyObject*>(type));
}

PyMethodDef methods[] = {py::dlpack_method<Producer>(), py::dlpack_device_method<Producer>(), {}};
PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(construct)},
                       {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                       {Py_tp_methods, methods},
                       {}};
PyType_Spec spec = {"tiny_array.Array", sizeof(Array), 0, Py_TPFLAGS_BASETYPE, slots};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny_array", nullptr, -1, {}, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit_tiny_array() {
  return py::guard([] {
    py::Ref module = py::checked(PyModule_Create(&definition));
    array_type = reinterpret_cast<PyTypeObject*>(py::checked(PyType_FromSpec(&spec)).release());
    py::publish<Producer>(array_type);
    if (PyModule_AddType(module.get(), array_type) != 0) throw py::PythonError();
    return module;
  });
}
