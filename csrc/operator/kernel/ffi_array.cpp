// Reading a tvm_ffi.Array, such as the plan that a kernel library passes to each run.
// Python's way through its items takes microseconds for each.
#include <atomic>
#include <cstring>

#include "../values.h"
#include "tvm_ffi_abi.h"

namespace torch_dlpack_ext::op {
namespace {

namespace py = dlx::python;

struct ArrayReader {
  PyObject* type;
  ffi::Function* size;  // both NULL where the release's ABI is not known
  ffi::Function* item;
};

// NULL unless the value is such an array. tvm.py finds the reader once, and it is never freed.
const ArrayReader* reader_of(PyObject* value) {
  static std::atomic<const ArrayReader*> known{nullptr};
  if (known.load() == nullptr && std::strcmp(Py_TYPE(value)->tp_name, "Array") == 0) {
    const auto module =
        py::checked(PyImport_ImportModule("torch_dlpack_ext._operator.kernels.tvm"));
    py::Ref found = py::checked(PyObject_CallMethod(module.get(), "array_reader", "(O)", value));
    if (found.get() == Py_None) return nullptr;
    PyObject* parts = found.release();
    const auto function = [parts](int at) {
      return static_cast<ffi::Function*>(PyLong_AsVoidPtr(PyTuple_GET_ITEM(parts, at)));
    };
    known = new ArrayReader{PyTuple_GET_ITEM(parts, 0), function(1), function(2)};
  }
  const ArrayReader* reader = known.load();
  return reader != nullptr && has_type(value, reader->type) ? reader : nullptr;
}

}  // namespace

py::Ref ints_of_ffi_array(PyObject* value) {
  const ArrayReader* reader = reader_of(value);
  if (reader == nullptr || reader->size == nullptr) return {};
  static PyObject* const handle_name = py::intern("__chandle__");
  const py::Ref handle = py::checked(PyObject_CallMethodNoArgs(value, handle_name));
  auto* array = static_cast<ffi::Object*>(PyLong_AsVoidPtr(handle.get()));
  if (array == nullptr) return {};
  ffi::Any arguments[] = {{array->type, 0, {}}, {ffi::kInt, 0, {}}};
  arguments[0].object = array;
  ffi::Any size{};
  if (reader->size->call(reader->size, arguments, 1, &size) != 0) return {};
  py::Ref list = py::checked(PyList_New(size.integer));
  for (int64_t& at = arguments[1].integer; at < size.integer; ++at) {
    ffi::Any item{};
    if (reader->item->call(reader->item, arguments, 2, &item) != 0) return {};
    if (item.type != ffi::kInt) {
      // The array still holds an item that is an object, so this is never the last reference.
      if (item.type >= ffi::kFirstObject) {
        reinterpret_cast<std::atomic<uint64_t>&>(item.object->counts).fetch_sub(1);
      }
      return {};
    }
    PyList_SET_ITEM(list.get(), at, py::checked(PyLong_FromLongLong(item.integer)).release());
  }
  return list;
}

}  // namespace torch_dlpack_ext::op
