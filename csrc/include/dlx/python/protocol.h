// The producer's side of the Python protocol: __dlpack__ and __dlpack_device__.
#pragma once

#include "object.h"

#include <cstdint>
#include <utility>

#include "../device.h"
#include "../error.h"
#include "../host.h"
#include "../tensor.h"
#include "arguments.h"
#include "capsule.h"
#include "guard.h"
#include "request.h"

DLX_BEGIN_NAMESPACE
namespace python {

namespace detail {

// Empty where `max_version` is neither None nor two ints.
DLX_INLINE std::optional<Format> read_format(PyObject* max_version) noexcept {
  if (!is_given(max_version)) return Format::kLegacy;
  int32_t major = 0;
  int32_t minor = 0;
  if (!read_pair(max_version, major, minor)) return std::nullopt;
  return major >= 1 ? Format::kVersioned : Format::kLegacy;
}

// The consumer's stream as a native handle. Empty where there is nothing to wait for.
inline std::optional<void*> read_stream(PyObject* stream, DLDevice device) {
  if (!is_given(stream)) {
    return is_host(device.device_type) ? std::nullopt : std::optional<void*>(nullptr);
  }
  if (!PyLong_CheckExact(stream)) {
    fail(ErrorKind::kType, "stream must be an int or None, got ", Py_TYPE(stream)->tp_name);
  }
  const long long number = PyLong_AsLongLong(stream);
  if (number == -1 && PyErr_Occurred() != nullptr) throw PythonError();
  if (number == -1) return std::nullopt;
  const bool cuda = device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged;
  const bool reserved = device.device_type == kDLROCM && (number == 1 || number == 2);
  if (is_host(device.device_type) || number < 0 || reserved || (cuda && number == 0)) {
    fail(ErrorKind::kValue, "stream ", number, " is not valid on ", to_string(device),
         "; pass None for the default");
  }
  return reinterpret_cast<void*>(cuda && number == 1 ? 0 : static_cast<uintptr_t>(number));
}

template <class Producer>
Ref answer(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  const Names& known = Names::get();
  PyObject* const names[] = {known.stream, known.max_version, known.dl_device, known.copy};
  PyObject* values[4] = {};
  read_keywords("__dlpack__", 0, args, count, keywords, names, values);
  const auto [stream, max_version, dl_device, copy] = values;
  const std::optional<Format> format = read_format(plain_pair(max_version).get());
  const std::optional<DLDevice> wanted =
      is_given(dl_device) ? read_device(plain_pair(dl_device).get()) : kCpu;
  if (!format || !wanted) {
    fail(ErrorKind::kType, format ? "dl_device" : "max_version", " must be a tuple of two ints");
  }

  Tensor tensor = Producer::export_tensor(self);
  const DLDevice device = tensor.view().device();
  if (is_given(dl_device) && !same(*wanted, device)) {
    fail(ErrorKind::kBuffer, "the array is on ", to_string(device), ", not on ", to_string(*wanted),
         "; move it in its own framework");
  }
  if (const auto handle = read_stream(stream, device)) Producer::make_ready(self, device, *handle);
  if (read_flag("copy", copy).value_or(false)) tensor = copy_host(tensor.view());
  return to_capsule(std::move(tensor), *format);
}

}  // namespace detail

// Entries for a type's method table. `Producer` is as for publish().
template <class Producer>
PyMethodDef dlpack_method() noexcept {
  const auto method = [](PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* names) {
    return guard([&] { return detail::answer<Producer>(self, args, count, names); });
  };
  return {"__dlpack__", as_method(+method), METH_FASTCALL | METH_KEYWORDS,
          "__dlpack__($self, /, *, stream=None, max_version=None, dl_device=None, copy=None)\n"
          "--\n\nExport the array as a DLPack capsule."};
}

template <class Producer>
PyMethodDef dlpack_device_method() noexcept {
  const auto method = [](PyObject* self, PyObject* /*unused*/) {
    return guard(
        [&] { return detail::device_pair(Producer::export_tensor(self).view().device()); });
  };
  return {"__dlpack_device__", method, METH_NOARGS, "The array's DLPack device type and id."};
}

}  // namespace python
DLX_END_NAMESPACE
