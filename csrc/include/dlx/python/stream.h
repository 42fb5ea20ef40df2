// The stream on which a consumer will use device data.
#pragma once

#include "table.h"

#include <optional>

#include "../core/abi.h"
#include "../core/device.h"

DLX_BEGIN_NAMESPACE
namespace python {

namespace detail {

// The stream on which the framework of a GPU array works, where it has no table to say so.
DLX_COLD inline std::optional<void*> find_framework_stream(PyObject* array, DLDevice device) {
  Ref number;
  if (derives_from(array, "torch._C.")) {
    const Ref cuda = checked(PyImport_ImportModule("torch.cuda"));
    const Ref stream =
        checked(PyObject_CallMethod(cuda.get(), "current_stream", "i", device.device_id));
    number = checked(PyObject_GetAttrString(stream.get(), "cuda_stream"));
  } else {
    // CuPy and Numba name it here. A producer refuses this for a dtype that NumPy lacks.
    const Ref described = Ref::steal(PyObject_GetAttrString(array, "__cuda_array_interface__"));
    if (described) number = Ref::steal(PyMapping_GetItemString(described.get(), "stream"));
    PyErr_Clear();
  }
  if (!number || !PyLong_Check(number.get())) return std::nullopt;
  void* handle = PyLong_AsVoidPtr(number.get());
  if (PyErr_Occurred() != nullptr) throw PythonError();
  return handle == reinterpret_cast<void*>(1) ? nullptr : handle;  // CUDA's default stream
}

}  // namespace detail

// The device's default stream, unless made by one of the functions below.
class Stream {
 public:
  Stream() noexcept = default;

  // A cudaStream_t or hipStream_t.
  static Stream native(void* handle) noexcept {
    Stream stream;
    stream.handle_ = handle;
    return stream;
  }

  // The current stream of the table's framework, asked for at the first use.
  static Stream current(Table table) noexcept {
    Stream stream;
    stream.table_ = table;
    return stream;
  }

  // Opts out of the stream exchange: the caller orders the work itself.
  static Stream no_sync() noexcept {
    Stream stream;
    stream.synchronizes_ = false;
    return stream;
  }

  bool synchronizes() const noexcept { return synchronizes_; }

  // The native handle on that device. NULL is the default stream.
  void* handle(DLDevice device) const {
    if (is_host(device.device_type)) return nullptr;
    if (same(device, asked_for_)) return handle_;
    if (table_) {
      handle_ = table_.current_stream(device);
    } else if (array_ != nullptr && is_gpu(device.device_type)) {
      const std::optional<void*> found = detail::find_framework_stream(array_, device);
      handle_ = found.value_or(nullptr);
      is_guess_ = !found;
    }
    asked_for_ = device;
    return handle_;
  }

 private:
  friend class Call;

  PyObject* array_ = nullptr;  // stands for a framework without a table
  Table table_;
  mutable void* handle_ = nullptr;
  mutable DLDevice asked_for_ = kCpu;
  mutable bool is_guess_ = false;
  bool synchronizes_ = true;
};

}  // namespace python
DLX_END_NAMESPACE
