#include "functions.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <optional>
#include <utility>
#include <vector>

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

// For a subclass with a table of its own, or with none. Its table or its __dlpack__ describes the
// tensor. A hold of ours keeps the memory whatever happens to the source, and leaves a
// copy-on-write tensor shared.
DLX_NOINLINE dlx::Tensor fetch_overridden(PyObject* object, py::Table own) {
  const auto method_of = [](void* type) {
    return py::checked(PyObject_GetAttrString(static_cast<PyObject*>(type), "__dlpack__"));
  };
  const py::Stream stream = py::Stream::current(table());
  if (!own.can_export()) {
    if (method_of(Py_TYPE(object)).get() == method_of(THPVariableClass).get()) {
      return table().export_no_sync(object);
    }
    // A wrapper has no memory for us to check or hold.
    if (unwrap(object).unsafeGetTensorImpl()->is_python_dispatch()) {
      return py::detail::request(object, stream);
    }
  }
  DLTensor unused;
  Describer::describe(object, unused, Access::kRead);
  dlx::Tensor theirs =
      own.can_export() ? own.export_no_sync(object) : py::detail::request(object, stream);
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
  const py::Table common = py::Table::of(reinterpret_cast<PyTypeObject*>(THPVariableClass));
  return own.raw() == common.raw() ? table().export_no_sync(object) : fetch_overridden(object, own);
}

bool is_reachable(DLDevice device) {
  if (dlx::is_host(device.device_type)) return true;
  const std::optional<c10::DeviceType> type = Devices::torch_type(device.device_type);
  return type && Devices::count(*type) > 0;
}

// We copy where we can. The producer must where torch lacks its device, or where it refuses to
// show its memory.
dlx::Tensor fetch_allowing_copy(PyObject* object, const ImportOptions& options,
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
  if (options.copy != false) return fetch_allowing_copy(object, options, stream);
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

// An axis whose negative stride is ever taken, or -1.
int32_t find_backward_axis(const dlx::ValidView& view) {
  for (int32_t axis = 0; view.footprint().elements != 0 && axis < view.rank(); ++axis) {
    if (view.size(axis) > 1 && view.stride(axis) < 0) return axis;
  }
  return -1;
}

// For a view without a backward axis, such as a flipped batch of one.
DLX_NOINLINE at::Tensor alias_forwards(const dlx::ValidView& view) {
  std::vector<int64_t> strides(view.strides().begin(), view.strides().end());
  for (int64_t& stride : strides) stride = stride < 0 ? 1 : stride;
  DLTensor forwards = view.raw();
  forwards.strides = strides.data();
  return alias(dlx::ValidView(forwards, view.flags()));
}

DLX_NOINLINE py::Ref import_copy(PyObject* object, const dlx::ValidView& view,
                                 const ImportOptions& options) {
  const c10::Device origin = Devices::to_torch(view.device());
  const c10::Device target = options.device.value_or(origin);
  if (options.copy == false) {
    if (target == origin) {
      refuse("the stride on axis ", find_backward_axis(view),
             " is negative, which needs a copy in torch; pass copy=None or copy=True");
    }
    refuse("moving from ", origin.str(), " to ", target.str(),
           " needs a copy; pass copy=None or copy=True");
  }
  py::Ref result = to_python(copy_tensor(view, target, is_tensor(object)));
  options.requirements.check(table().borrow_no_sync(result.get()));
  return result;
}

py::Ref import_object(PyObject* object, const ImportOptions& options) {
  dlx::Tensor source = fetch(object, options);
  const dlx::ValidView view = source.valid_view();
  const bool has_negative_stride = find_reversed_axis(view.raw()) >= 0;
  if (DLX_UNLIKELY(options.copy == true || (has_negative_stride && find_backward_axis(view) >= 0) ||
                   (options.device && *options.device != Devices::to_torch(view.device())))) {
    return import_copy(object, view, options);
  }
  if (options.copy == false && (view.flags() & dlx::kCopied) != 0 &&
      !PyCapsule_CheckExact(object)) {
    refuse(Py_TYPE(object)->tp_name, " can only export a copy; pass copy=None or copy=True");
  }
  options.requirements.check(view);
  py::Ref result =
      to_python(DLX_UNLIKELY(has_negative_stride) ? alias_forwards(view) : alias(view));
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
