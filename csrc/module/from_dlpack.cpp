#include "functions.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <optional>
#include <utility>

#include <dlx/python/arguments.h>
#include <dlx/python/consumer.h>

#include "../torch/copy.h"
#include "../torch/describe.h"
#include "../torch/export.h"
#include "../torch/import.h"
#include "../torch/table.h"

namespace torch_dlpack_ext::binding {
namespace {

namespace py = dlx::python;

struct ImportOptions {
  std::optional<c10::Device> device;
  std::optional<bool> copy;
  dlx::Requirements requirements;
};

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
  const Py_ssize_t bytes = PyNumber_AsSsize_t(value, PyExc_OverflowError);
  if (bytes == -1 && PyErr_Occurred() != nullptr) throw py::PythonError();
  if (bytes < 0) {
    dlx::fail(dlx::ErrorKind::kValue, "require_alignment is ", bytes, "; give bytes, or 0 for any");
  }
  return static_cast<size_t>(bytes);
}

DLX_NOINLINE ImportOptions read_options(PyObject* const* args, Py_ssize_t count,
                                        PyObject* keywords) {
  using py::detail::intern;
  static PyObject* const names[] = {intern("device"), intern("copy"), intern("require_contiguous"),
                                    intern("require_alignment")};
  PyObject* values[4] = {};
  py::detail::read_keywords("from_dlpack", 1, args, count, keywords, names, values);
  const auto [device, copy, contiguous, alignment] = values;
  ImportOptions options;
  if (py::detail::is_given(device)) options.device = read_target(device);
  options.copy = py::detail::read_flag("copy", copy);
  options.requirements =
      dlx::Requirements()
          .contiguous(py::detail::read_flag("require_contiguous", contiguous).value_or(false))
          .aligned(py::detail::is_given(alignment) ? read_alignment(alignment) : 0);
  return options;
}

// The subclass's table describes the tensor. A hold of ours keeps the memory whatever happens to
// the source, and leaves a copy-on-write tensor shared.
DLX_NOINLINE dlx::Tensor fetch_overridden(PyObject* object, py::Table own) {
  DLTensor unused;
  Describer::describe(object, unused, Access::kRead);
  dlx::Tensor theirs = own.export_no_sync(object);
  const dlx::View view = theirs.view();
  std::pair owners(std::move(theirs), export_tensor(object, Access::kRead));
  return dlx::Builder(std::move(owners), view.rank()).like(view).flags(view.flags()).build();
}

// A torch tensor is on torch's current stream already, and gets our checks whichever table it has.
dlx::Tensor fetch_torch(PyObject* object) {
  if (unwrap(object).requires_grad()) {
    refuse("the tensor requires grad, which DLPack cannot carry; pass detach()");
  }
  const py::Table own = py::Table::of(object);
  const bool overridden =
      own.raw() != py::Table::of(reinterpret_cast<PyTypeObject*>(THPVariableClass)).raw();
  return overridden && own.can_export() ? fetch_overridden(object, own)
                                        : table().export_no_sync(object);
}

bool is_reachable(DLDevice device) {
  if (dlx::is_host(device.device_type)) return true;
  const std::optional<c10::DeviceType> type = Devices::torch_type(device.device_type);
  return type && Devices::count(*type) > 0;
}

// We copy where we can. The producer must where torch lacks its device, or where it refuses to
// show its memory.
DLX_NOINLINE dlx::Tensor fetch_allowing_copy(PyObject* object, const ImportOptions& options,
                                             const py::Stream& stream) {
  py::detail::Wishes copy{true, std::nullopt};
  if (options.device) copy.device = Devices::to_dlpack(*options.device);
  if (copy.device && py::detail::has_protocol(object) &&
      !is_reachable(py::detail::ask_device(object))) {
    return py::detail::request(object, stream, copy);
  }
  try {
    return py::detail::acquire(object, py::Table::of(object), stream, false);
  } catch (const py::PythonError& refusal) {
    return py::detail::fall_back(object, refusal, stream, copy);
  }
}

dlx::Tensor fetch(PyObject* object, const ImportOptions& options) {
  if (is_tensor(object)) return fetch_torch(object);
  const py::Stream stream = py::Stream::current(table());
  if (options.copy.value_or(options.device.has_value())) {
    return fetch_allowing_copy(object, options, stream);
  }
  return py::detail::acquire(object, py::Table::of(object), stream, false, {options.copy, {}});
}

DLX_COLD void warn_read_only_once() {
  static std::atomic<bool> warned{false};
  if (warned.exchange(true)) return;
  const char* message =
      "the array is read-only, but torch tensors are not: writing to the result is undefined. "
      "Pass copy=True for a writable tensor. This warning is given once.";
  if (PyErr_WarnEx(PyExc_UserWarning, message, 1) != 0) throw py::PythonError();
}

DLX_NOINLINE py::Ref import_copy(const dlx::ValidView& view, const ImportOptions& options) {
  const c10::Device origin = Devices::to_torch(view.device());
  const c10::Device target = options.device.value_or(origin);
  if (options.copy == false) {
    if (target == origin) {
      refuse("the stride on axis ", find_reversed_axis(view.raw()),
             " is negative, which needs a copy in torch; pass copy=None or copy=True");
    }
    refuse("moving from ", origin.str(), " to ", target.str(),
           " needs a copy; pass copy=None or copy=True");
  }
  py::Ref result = to_python(copy_tensor(view, target));
  options.requirements.check(table().borrow_no_sync(result.get()));
  return result;
}

py::Ref import_object(PyObject* object, const ImportOptions& options) {
  dlx::Tensor source = fetch(object, options);
  const dlx::ValidView view = source.valid_view();
  if (DLX_UNLIKELY(options.copy == true || find_reversed_axis(view.raw()) >= 0 ||
                   (options.device && *options.device != Devices::to_torch(view.device())))) {
    return import_copy(view, options);
  }
  if (options.copy == false && (view.flags() & dlx::kCopied) != 0 &&
      !PyCapsule_CheckExact(object)) {
    refuse(Py_TYPE(object)->tp_name, " can only export a copy; pass copy=None or copy=True");
  }
  options.requirements.check(view);
  py::Ref result = to_python(alias(view));
  if (DLX_UNLIKELY(view.is_read_only())) warn_read_only_once();
  adopt(result.get(), std::move(source));
  return result;
}

}  // namespace

PyObject* from_dlpack(PyObject* /*self*/, PyObject* const* args, Py_ssize_t count,
                      PyObject* keywords) {
  return py::guard([&] {
    const bool plain = count == 1 && keywords == nullptr;
    const ImportOptions options = plain ? ImportOptions() : read_options(args, count, keywords);
    return import_object(args[0], options);
  });
}

}  // namespace torch_dlpack_ext::binding
