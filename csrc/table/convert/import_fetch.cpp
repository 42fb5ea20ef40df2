#include "import_fetch.h"

#include <c10/core/DeviceGuard.h>

#include <utility>

#include <dlx/python/consumer.h>

#include "../torch/describe.h"
#include "../torch/export.h"
#include "../torch/torch_table.h"
#include "copy.h"

namespace torch_dlpack_ext::binding {
namespace {

// Whether a class overrides __dlpack__ below the class that gives the type its table.
bool method_hides_table(PyTypeObject* type) {
  static PyObject* const names[] = {py::intern("__dlpack__"), py::intern(py::kTableAttribute),
                                    py::intern(py::kLegacyTableAttribute)};
  const auto depth = [type](int name) { return py::depth_of_definition(type, names[name]); };
  const Py_ssize_t method = depth(0);
  return method < depth(1) && method < depth(2) &&
         py::checked(PyObject_GetAttr(reinterpret_cast<PyObject*>(type), names[0])).get() !=
             Py_None;
}

// Whether torch.from_dlpack would run code of the tensor's own class.
bool overrides_protocol(PyObject* tensor) {
  const auto member = [](void* type, const char* name) {
    const py::Ref found = py::checked(PyObject_GetAttrString(static_cast<PyObject*>(type), name));
    return PyMethod_Check(found.get()) ? py::Ref::share(PyMethod_GET_FUNCTION(found.get())) : found;
  };
  const auto overrides = [&](const char* name) {
    // A C function here is torch's marker for "no __torch_function__".
    const py::Ref own = member(Py_TYPE(tensor), name);
    return own.get() != member(THPVariableClass, name).get() && own.get() != Py_None &&
           !PyCFunction_Check(own.get());
  };
  return overrides("__dlpack__") || overrides("__torch_function__");
}

bool will_copy(const at::Tensor& tensor, const ImportOptions& options) {
  return options.copy.value_or(options.device && *options.device != tensor.device());
}

// A torch tensor is on torch's current stream already, and gets our checks whichever table it has.
dlx::Tensor fetch_plain(const ImportOptions& options) {
  const at::Tensor& tensor = unwrap(options.source);
  if (DLX_UNLIKELY(options.copy == false) && (tensor.is_conj() || tensor.is_neg())) {
    raise_error("CopyNeededError",
                "the tensor has the conjugate or negative bit set, which DLPack cannot express; "
                "pass copy=True, or its resolve_conj() or resolve_neg()");
  }
  if (!will_copy(tensor, options)) return table().export_no_sync(options.source);
  const py::Ref resolved = resolve_values(options.source);
  return export_tensor(resolved ? resolved.get() : options.source, Access::kRead);
}

// `theirs` is a subclass's account of its tensor. If that shows the tensor's own memory, our checks
// apply, and a hold of ours keeps the memory whatever happens to the source.
dlx::Tensor check_and_hold(dlx::Tensor theirs, const ImportOptions& options) {
  const dlx::View view = theirs.view();
  if (!lies_in_storage(view, unwrap(options.source))) return theirs;
  if (will_copy(unwrap(options.source), options)) {
    if (const py::Ref resolved = resolve_values(options.source))
      return export_tensor(resolved.get());
  }
  dlx::Tensor ours =
      export_tensor(options.source, view.is_read_only() ? Access::kRead : Access::kWrite);
  const dlx::View own = ours.view();
  bool same = view.address() == own.address() && dlx::same(view.dtype(), own.dtype()) &&
              view.rank() == own.rank();
  for (int32_t axis = 0; same && axis < own.rank(); ++axis) {
    same = view.size(axis) == own.size(axis) &&
           (own.size(axis) == 1 || view.stride(axis) == own.stride(axis));
  }
  if (same) return ours;
  std::pair owners(std::move(theirs), std::move(ours));
  return dlx::Builder(std::move(owners), view.rank()).like(view).flags(view.flags()).build();
}

bool is_refusal_of_sign(const py::PythonError& error) {
  if (!error.matches(PyExc_BufferError)) return false;
  return PyUnicode_Contains(py::checked(PyObject_Str(error.value())).get(),
                            py::checked(PyUnicode_FromString("resolve_neg()")).get()) == 1;
}

dlx::Tensor ask_subclass(const ImportOptions& options) {
  const at::Tensor& tensor = unwrap(options.source);
  c10::StorageImpl* storage = storage_of(*tensor.unsafeGetTensorImpl());
  // Torch's __dlpack__ refuses a tensor on another device than the current one.
  c10::OptionalDeviceGuard on_device;
  py::ExportOptions asked;
  if (storage != nullptr && readable_data(*storage) != nullptr) {
    if (storage->device().is_cuda()) on_device.reset_device(storage->device());
    // Pass the copy on to __dlpack__, whose plain export would unshare a copy-on-write source.
    if (options.copy == true && is_copy_on_write(*storage)) {
      asked.copy = true;
    }
  }
  try {
    return py::ask_for_tensor(options.source, py::Stream::current(table()), asked);
  } catch (const py::PythonError& error) {
    // The subclass has passed its own memory on to our native method. A copy resolves the sign.
    if (!tensor.is_neg() || !will_copy(tensor, options) || !is_refusal_of_sign(error)) throw;
  }
  return fetch_plain(options);
}

dlx::Tensor fetch_torch(const ImportOptions& options) {
  PyObject* tensor = options.source;
  auto* const plain_type = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  py::Table own;
  if (Py_TYPE(tensor) != plain_type) {
    if (py::Table::of(tensor).raw() != py::Table::of(plain_type).raw() &&
        !method_hides_table(Py_TYPE(tensor))) {
      own = py::Table::of(tensor);
    }
    if (!own.can_export() && overrides_protocol(tensor)) {
      return check_and_hold(ask_subclass(options), options);
    }
  }
  if (unwrap(tensor).requires_grad()) {
    refuse("the tensor requires grad, which DLPack cannot carry; pass detach()");
  }
  return own.can_export() ? check_and_hold(own.export_no_sync(tensor), options)
                          : fetch_plain(options);
}

bool is_reachable(DLDevice device) {
  if (dlx::is_host(device.device_type)) return true;
  const std::optional<c10::DeviceType> type = Devices::torch_type(device.device_type);
  return type && Devices::count(*type) > 0;
}

// Paddle's table hands out a tensor that needs a gradient, and only its __dlpack__ refuses that.
bool is_paddles(PyTypeObject* type) {
  static PyObject* const mark = py::intern("stop_gradient");
  return _PyType_Lookup(type, mark) != nullptr;
}

// We copy where we can. The producer must where torch lacks its device, or where it refuses to
// show its memory.
dlx::Tensor fetch_foreign(const ImportOptions& options) {
  PyObject* object = options.source;
  const py::Stream stream = py::Stream::current(table());
  py::Table own = py::Table::of(object);
  if (own && (method_hides_table(Py_TYPE(object)) || is_paddles(Py_TYPE(object)))) own = {};
  if (options.copy == false) return py::take_unchecked(object, own, stream, false, {false, {}});
  py::ExportOptions copy{true, std::nullopt};
  if (options.device) copy.device = Devices::to_dlpack(*options.device);
  if (copy.device && py::has_dlpack_method(object) && !is_reachable(py::ask_device(object))) {
    return py::ask_for_tensor(object, stream, copy);
  }
  try {
    return py::take_unchecked(object, own, stream, false);
  } catch (const py::PythonError& refusal) {
    return py::ask_after_refusal(object, refusal, stream, copy);
  }
}

}  // namespace

bool lies_in_storage(const dlx::View& view, const at::Tensor& tensor) {
  const c10::StorageImpl* storage = storage_of(*tensor.unsafeGetTensorImpl());
  if (storage == nullptr || view.element_count() == 0) return false;
  const uintptr_t start = view.address() - reinterpret_cast<uintptr_t>(readable_data(*storage));
  return start < storage->nbytes() || start == tensor.storage_offset() * tensor.itemsize();
}

dlx::Tensor fetch(const ImportOptions& options) {
  PyObject* object = options.source;
  if (is_tensor(object)) return fetch_torch(options);
  try {
    return fetch_foreign(options);
  } catch (const std::exception&) {
    if (PyCapsule_CheckExact(object) || py::Table::of(object) || py::has_dlpack_method(object))
      throw;
  }
  raise_error("NotAnArrayError",
              std::string("expected an array with __dlpack__ or a DLPack capsule, got ") +
                  Py_TYPE(object)->tp_name + "; convert it to an array first");
}

}  // namespace torch_dlpack_ext::binding
