// The consumer's side of the Python protocol: calling __dlpack__.
#pragma once

#include "object.h"

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>

#include "../core/abi.h"
#include "../core/device.h"
#include "../core/error.h"
#include "../core/tensor.h"
#include "capsule.h"
#include "stream.h"

DLX_BEGIN_NAMESPACE
namespace python {

// What a consumer may ask of __dlpack__ besides the stream.
struct ExportOptions {
  std::optional<bool> copy;
  std::optional<DLDevice> device;
};

namespace detail {

// The protocol's interned names.
struct Names {
  PyObject* dlpack = intern("__dlpack__");
  PyObject* dlpack_device = intern("__dlpack_device__");
  PyObject* stream = intern("stream");
  PyObject* max_version = intern("max_version");
  PyObject* dl_device = intern("dl_device");
  PyObject* copy = intern("copy");

  DLX_INLINE static const Names& get() {
    static const Names names;
    return names;
  }
};

// Reads a version or a device. False, with no error set, for anything but a tuple of two ints.
DLX_INLINE bool read_pair(PyObject* pair, int32_t& first, int32_t& second) noexcept {
  if (!PyTuple_Check(pair) || detail::tuple_size(pair) != 2) return false;
  const auto read = [](PyObject* item, int32_t& out) {
    if (!PyLong_Check(item)) return false;
    int overflow = 0;
    const long value = PyLong_AsLongAndOverflow(item, &overflow);
    out = static_cast<int32_t>(value);
    return overflow == 0 && out == value;
  };
  return read(detail::tuple_item(pair, 0), first) && read(detail::tuple_item(pair, 1), second);
}

DLX_INLINE std::optional<DLDevice> read_device(PyObject* pair) noexcept {
  int32_t type = 0;
  int32_t id = 0;
  if (!read_pair(pair, type, id)) return std::nullopt;
  return DLDevice{static_cast<DLDeviceType>(type), id};
}

// The two numbers as a tuple of ints, where they came in another form: a list, NumPy's integers,
// or None for the second, as in Paddle's CPU device. Anything else comes back as it is.
inline Ref plain_pair(PyObject* pair) {
  int32_t unused = 0;
  if (pair == nullptr || read_pair(pair, unused, unused) ||
      !(PyTuple_Check(pair) || PyList_Check(pair)) || PySequence_Size(pair) != 2) {
    return Ref::share(pair);
  }
  const Ref first = checked(PySequence_GetItem(pair, 0));
  Ref second = checked(PySequence_GetItem(pair, 1));
  if (second.get() == Py_None) second = checked(PyLong_FromLong(0));
  if (PyIndex_Check(first.get()) == 0 || PyIndex_Check(second.get()) == 0) return Ref::share(pair);
  return checked(PyTuple_Pack(2, checked(PyNumber_Index(first.get())).get(),
                              checked(PyNumber_Index(second.get())).get()));
}

inline Ref device_pair(DLDevice device) {
  return checked(Py_BuildValue("(ii)", static_cast<int>(device.device_type), device.device_id));
}

// Empty where the protocol has no number for the device's streams.
inline Ref stream_argument(PyObject* object, const Stream& stream, DLDevice device) {
  if (!is_gpu(device.device_type)) return {};
  if (!stream.synchronizes()) {
    // JAX hands any number to the driver as a stream. Without one, it waits for the array.
    if (derives_from(object, "jaxlib.")) return {};
    return checked(PyLong_FromLong(-1));
  }
  void* handle = stream.handle(device);
  // The protocol calls CUDA's default stream 1 and ROCm's 0.
  if (handle == nullptr && device.device_type != kDLROCM) return checked(PyLong_FromLong(1));
  return checked(PyLong_FromVoidPtr(handle));
}

// Returns NULL with the producer's exception set.
inline PyObject* call_dlpack(PyObject* object, PyObject* stream, Format format,
                             const ExportOptions& options) {
  const Names& names = Names::get();
  static PyObject* const version =
      checked(Py_BuildValue("(II)", kVersion.major, kVersion.minor)).release();
  static PyObject* const version_only = checked(PyTuple_Pack(1, names.max_version)).release();

  PyObject* values[5] = {object};
  PyObject* keywords[4] = {};
  Py_ssize_t count = 0;
  const auto pass = [&](PyObject* keyword, PyObject* value) {
    keywords[count] = keyword;
    values[++count] = value;
  };
  Ref device;
  if (format == Format::kVersioned) pass(names.max_version, version);
  if (options.copy) pass(names.copy, *options.copy ? Py_True : Py_False);
  if (options.device) device = device_pair(*options.device);
  if (device) pass(names.dl_device, device.get());
  if (stream != nullptr) pass(names.stream, stream);

  Ref tuple;
  if (count == 1 && format == Format::kVersioned) {
    tuple = Ref::share(version_only);
  } else if (count > 0) {
    tuple = checked(PyTuple_Pack(count, keywords[0], keywords[1], keywords[2], keywords[3]));
  }
  return call_method(names.dlpack, values, tuple.get());
}

// Whether the pending exception says that a keyword is unknown. If so, it is cleared.
inline bool clear_unknown_keyword() noexcept {
  const bool unknown = PyErr_ExceptionMatches(PyExc_TypeError) != 0 ||
                       PyErr_ExceptionMatches(PyExc_NotImplementedError) != 0;
  if (unknown) PyErr_Clear();
  return unknown;
}

// Versioned first; a producer that does not know the keywords is asked again with fewer.
inline Ref negotiate(PyObject* object, PyObject* stream, const ExportOptions& options) {
  PyObject* capsule = call_dlpack(object, stream, Format::kVersioned, options);
  if (capsule != nullptr || !clear_unknown_keyword()) return checked(capsule);
  capsule = call_dlpack(object, stream, Format::kLegacy, options);
  if (capsule != nullptr || !(options.copy || options.device) || !clear_unknown_keyword()) {
    return checked(capsule);
  }
  return checked(call_dlpack(object, stream, Format::kLegacy, {}));
}

}  // namespace detail

// Whether the object has __dlpack__.
inline bool has_dlpack_method(PyObject* object) {
  return static_cast<bool>(optional_attribute(object, "__dlpack__"));
}

// Calls __dlpack_device__. An object with __dlpack__ alone is taken to be on the CPU.
inline DLDevice ask_device(PyObject* object) {
  const Ref pair =
      Ref::steal(detail::call_method(detail::Names::get().dlpack_device, &object, nullptr));
  if (DLX_UNLIKELY(!pair)) {
    PythonError error;
    if (!error.matches(PyExc_AttributeError) || optional_attribute(object, "__dlpack_device__")) {
      throw std::move(error);
    }
    if (has_dlpack_method(object)) return kCpu;
    fail(ErrorKind::kType, "expected an array with __dlpack__ or a DLPack capsule, got ",
         detail::type_name(object), "; convert it to an array first");
  }
  if (const auto device = detail::read_device(detail::plain_pair(pair.get()).get())) return *device;
  fail(ErrorKind::kType, detail::type_name(object),
       ".__dlpack_device__ did not return two ints; report it to the producer");
}

// Calls __dlpack__. The tensor is not validated, and a producer may ignore the options.
inline Tensor ask_for_tensor(PyObject* object, const Stream& stream,
                             const ExportOptions& options = {}) {
#ifndef Py_LIMITED_API
  // The device only chooses the stream, and NumPy takes none.
  if (std::strcmp(Py_TYPE(object)->tp_name, "numpy.ndarray") == 0) {
    return from_capsule(detail::negotiate(object, nullptr, options).get());
  }
#endif
  const DLDevice device = options.device ? *options.device : ask_device(object);
  const Ref number = detail::stream_argument(object, stream, device);
  try {
    return from_capsule(detail::negotiate(object, number.get(), options).get());
  } catch (const PythonError& error) {
    // A NumPy array can hold managed memory, but takes no stream.
    const bool no_streams = error.matches(PyExc_RuntimeError) || error.matches(PyExc_ValueError);
    if (device.device_type != kDLCUDAManaged || !no_streams) throw;
  }
  return from_capsule(detail::negotiate(object, nullptr, options).get());
}

}  // namespace python
DLX_END_NAMESPACE
