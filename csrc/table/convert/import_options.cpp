#include "import_options.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <dlx/python/arguments.h>

#include "../torch/devices.h"
#include "../torch/errors.h"

namespace torch_dlpack_ext::binding {
namespace {

// Anything that torch.device() takes. Without an index it is the backend's current device.
c10::Device read_target(PyObject* value) {
  const auto torch = py::checked(PyImport_ImportModule("torch"));
  const auto parsed = py::checked(PyObject_CallMethod(torch.get(), "device", "(O)", value));
  const auto text = py::checked(PyObject_Str(parsed.get()));
  const char* name = PyUnicode_AsUTF8(text.get());
  if (name == nullptr) throw py::PythonError();
  const c10::Device device(name);
  if (device.is_cpu()) return c10::kCPU;
  Devices::to_torch(Devices::to_dlpack(device));
  Devices::start_backend(device.type());
  return device.has_index() ? device : c10::impl::getDeviceGuardImpl(device.type())->getDevice();
}

size_t read_alignment(PyObject* value) {
  constexpr Py_ssize_t kLargest = PY_SSIZE_T_MAX / 64;  // leaves room to pad a copy
  const Py_ssize_t bytes = PyNumber_AsSsize_t(value, PyExc_OverflowError);
  if (bytes == -1 && PyErr_Occurred() != nullptr) throw py::PythonError();
  if (bytes < 0 || bytes > kLargest) {
    dlx::fail(dlx::ErrorKind::kValue, "require_alignment is ", bytes, "; give bytes, or 0 for any");
  }
  return static_cast<size_t>(bytes);
}

}  // namespace

void refuse_copy(const std::string& need) {
  raise_error("CopyNeededError", need + " needs a copy; pass copy=None or copy=True");
}

ImportOptions read_options(PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  using py::intern;
  static PyObject* const names[] = {intern("ext_tensor"), intern("device"), intern("copy"),
                                    intern("require_contiguous"), intern("require_alignment")};
  PyObject* values[5] = {};
  py::read_keywords("from_dlpack", count, args, count, keywords, names, values);
  const auto [named_source, device, copy, contiguous, alignment] = values;
  if (count + (named_source != nullptr ? 1 : 0) != 1) {
    dlx::fail(dlx::ErrorKind::kType, "from_dlpack() takes the array as 1 positional argument or ",
              "as ext_tensor=, and its options by keyword; got ", count, " positional");
  }
  ImportOptions options;
  options.source = count == 1 ? args[0] : named_source;
  if (py::is_given(device)) options.device = read_target(device);
  options.copy = py::read_flag("copy", copy);
  if (py::is_given(alignment)) options.alignment = read_alignment(alignment);
  options.requirements =
      dlx::Requirements()
          .contiguous(py::read_flag("require_contiguous", contiguous).value_or(false))
          .aligned(options.alignment);
  return options;
}

}  // namespace torch_dlpack_ext::binding
