// The producer's side of the Python protocol: __dlpack__ and __dlpack_device__.
#pragma once

#include "object.h"

#include <cstdint>
#include <optional>
#include <utility>

#include "../core/device.h"
#include "../core/error.h"
#include "../core/host.h"
#include "../core/tensor.h"
#include "arguments.h"
#include "capsule.h"
#include "guard.h"
#include "request.h"

DLX_BEGIN_NAMESPACE
namespace python {

// The arguments of a call of __dlpack__.
struct ExportRequest : ExportOptions {
  Format format = Format::kLegacy;
  PyObject* stream = nullptr;  // borrowed

  // Each value may be NULL. Empty where one is not None, a tuple of two ints, or a bool for `copy`.
  DLX_INLINE static std::optional<ExportRequest> read(PyObject* stream, PyObject* max_version,
                                                      PyObject* dl_device,
                                                      PyObject* copy) noexcept {
    ExportRequest request;
    request.stream = stream;
    int32_t major = 0;
    int32_t minor = 0;
    if (is_given(max_version) && !detail::read_pair(max_version, major, minor)) return std::nullopt;
    if (major >= 1) request.format = Format::kVersioned;
    if (is_given(dl_device)) {
      request.device = detail::read_device(dl_device);
      if (!request.device) return std::nullopt;
    }
    if (is_given(copy)) {
      if (!PyBool_Check(copy)) return std::nullopt;
      request.copy = copy == Py_True;
    }
    return request;
  }

  // As read(), but a pair may also be a list, or hold NumPy's integers.
  static std::optional<ExportRequest> read_loosely(PyObject* stream, PyObject* max_version,
                                                   PyObject* dl_device, PyObject* copy) {
    return read(stream, detail::plain_pair(max_version).get(), detail::plain_pair(dl_device).get(),
                copy);
  }

  // The consumer's stream as a native handle, for data on `where`. Empty where there is nothing to
  // wait for. Throws for a number that the protocol forbids there.
  std::optional<void*> stream_on(DLDevice where) const {
    if (!is_given(stream)) {
      return is_host(where.device_type) ? std::nullopt : std::optional<void*>(nullptr);
    }
    if (!PyLong_CheckExact(stream)) {
      fail(ErrorKind::kType, "stream must be an int or None, got ", detail::type_name(stream));
    }
    const long long number = PyLong_AsLongLong(stream);
    if (number == -1 && PyErr_Occurred() != nullptr) throw PythonError();
    if (number == -1) return std::nullopt;
    const bool cuda = where.device_type == kDLCUDA || where.device_type == kDLCUDAManaged;
    const bool reserved = where.device_type == kDLROCM && (number == 1 || number == 2);
    if (is_host(where.device_type) || number < 0 || reserved || (cuda && number == 0)) {
      fail(ErrorKind::kValue, "stream ", number, " is not valid on ", to_string(where),
           "; pass None for the default");
    }
    return reinterpret_cast<void*>(cuda && number == 1 ? 0 : static_cast<uintptr_t>(number));
  }
};

namespace detail {

template <class Producer>
Ref answer(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  const Names& known = Names::get();
  PyObject* const names[] = {known.stream, known.max_version, known.dl_device, known.copy};
  PyObject* values[4] = {};
  read_keywords("__dlpack__", 0, args, count, keywords, names, values);
  const auto [stream, max_version, dl_device, copy] = values;
  const auto request = ExportRequest::read_loosely(stream, max_version, dl_device, nullptr);
  if (!request)
    fail(ErrorKind::kType, "max_version and dl_device must each be a tuple of two ints");

  Tensor tensor = Producer::export_tensor(self);
  const DLDevice device = tensor.view().device();
  if (request->device && !same(*request->device, device)) {
    fail(ErrorKind::kBuffer, "the array is on ", to_string(device), ", not on ",
         to_string(*request->device), "; move it in its own framework");
  }
  if (const auto handle = request->stream_on(device)) Producer::make_ready(self, device, *handle);
  if (read_flag("copy", copy).value_or(false)) tensor = copy_host(tensor.view());
  return to_capsule(std::move(tensor), request->format);
}

}  // namespace detail

// The entry for __dlpack__ in a type's method table. `Producer` is as for publish().
template <class Producer>
PyMethodDef dlpack_method() noexcept {
  const auto method = [](PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* names) {
    return guard([&] { return detail::answer<Producer>(self, args, count, names); });
  };
  return {"__dlpack__", as_method(+method), METH_FASTCALL | METH_KEYWORDS,
          "__dlpack__($self, /, *, stream=None, max_version=None, dl_device=None, copy=None)\n"
          "--\n\nExport the array as a DLPack capsule."};
}

// The same for __dlpack_device__.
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
