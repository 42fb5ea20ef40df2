#include "direct_route.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <utility>

#include "../torch/allocate.h"
#include "../torch/import.h"
#include "attributes.h"
#include "route_guard.h"

namespace torch_dlpack_ext::op {
namespace {

namespace py = dlx::python;

// References that last for a call, without the cost of clearing room for them all.
class Temporaries {
 public:
  Temporaries() {}  // NOLINT(modernize-use-equals-default): must not zero the array
  Temporaries(const Temporaries&) = delete;
  Temporaries& operator=(const Temporaries&) = delete;
  DLX_INLINE ~Temporaries() {
    while (count_ > 0) Py_DECREF(objects_[--count_]);
  }

  DLX_INLINE PyObject* keep(py::Ref object) { return objects_[count_++] = object.release(); }

 private:
  size_t count_ = 0;
  PyObject* objects_[kMostArguments];
};

// Of a normalised value.
template <class Visit>
DLX_INLINE void each_tensor(PyObject* value, const Visit& visit) {
  const bool is_list = PyList_CheckExact(value);
  PyObject* const* items = is_list ? PySequence_Fast_ITEMS(value) : &value;
  for (Py_ssize_t at = 0, count = is_list ? PyList_GET_SIZE(value) : 1; at < count; ++at) {
    if (is_tensor(items[at])) visit(*unwrap(items[at]).unsafeGetTensorImpl());
  }
}

// Excludes dispatch keys for a scope. Whatever else changes meanwhile stays so.
class Excluded {
 public:
  DLX_INLINE Excluded(const compat::LocalKeys& thread, c10::DispatchKeySet keys)
      : thread_(thread), added_(keys - thread.get().excluded_) {
    thread_.set_excluded(thread_.get().excluded_ | added_);
  }
  Excluded(const Excluded&) = delete;
  Excluded& operator=(const Excluded&) = delete;
  DLX_INLINE ~Excluded() { thread_.set_excluded(thread_.get().excluded_ - added_); }

 private:
  compat::LocalKeys thread_;
  c10::DispatchKeySet added_;
};

inline void bump_version(c10::TensorImpl& impl) {
  if (impl.version_counter().enabled() || compat::kRefusesInferenceWrites) impl.bump_version();
}

py::Ref new_tensor_like(const c10::TensorImpl& like) {
  const auto& extents = like.*Fields::kExtents;
  const c10::ScalarType dtype = c10::typeMetaToScalarType(like.dtype());
  DLTensor layout{};
  layout.ndim = static_cast<int32_t>(extents.size());
  layout.shape = const_cast<int64_t*>(extents.sizes_data());
  try {
    return to_python(
        tensor_on(allocate_storage(extents.sizes_arrayref(), dtype, like.device()), layout, dtype));
  } catch (...) {
    rethrow_as_refusal("allocate the result", dlx::ErrorKind::kRuntime);
  }
}

}  // namespace

DirectRoute::DirectRoute(PyObject* description)
    : signature_(attribute(description, "signature").get()),
      replay_(attribute(description, "replay")),
      hides_inner_writes_(flag_attribute(description, "hides_inner_writes")) {
  Guard::initialize();
  const py::Ref name = attribute(description, "name");
  const py::Ref overload = attribute(description, "overload");
  const char* texts[] = {PyUnicode_AsUTF8(name.get()), PyUnicode_AsUTF8(overload.get())};
  if (texts[0] == nullptr || texts[1] == nullptr) throw py::PythonError();
  const c10::OperatorHandle handle =
      c10::Dispatcher::singleton().findSchemaOrThrow(texts[0], texts[1]);
  const auto read = [&](std::optional<Backend>& backend, const char* key,
                        c10::BackendComponent bit) {
    const py::Ref kernel = given_attribute(description, key);
    if (!kernel) return;
    backend.emplace(Backend{{handle, bit}, attribute(kernel.get(), "function"), std::nullopt});
    const py::Ref native = given_attribute(kernel.get(), "native");
    if (native && Devices::is_tuned(c10::kCPU)) backend->native.emplace(native.get());
  };
  read(cpu_, "cpu", c10::BackendComponent::CPUBit);
  read(cuda_, "cuda", c10::BackendComponent::CUDABit);
}

bool DirectRoute::is_current() const {
  return (!cpu_ || cpu_->watched.are_unchanged()) && (!cuda_ || cuda_->watched.are_unchanged());
}

// `values` are the kernel's arguments.
DLX_INLINE py::Ref DirectRoute::run(const Backend& backend, PyObject* const* values,
                                    int gpu) const {
  if (backend.native) {
    const size_t count = signature_.parameters.size() + signature_.outputs.size();
    if (py::Ref result = backend.native->call(values, count, gpu)) return result;
  }
  return py::checked(PyObject_Vectorcall(backend.function.get(), values,
                                         signature_.kernel_positional,
                                         signature_.kernel_keywords.get()));
}

DLX_NOINLINE py::Ref DirectRoute::run_with_outputs(const Backend& backend, PyObject* const* values,
                                                   int gpu) const {
  const auto& outputs = signature_.outputs;
  const size_t count = signature_.parameters.size() + outputs.size();
  PyObject* arguments[kMostArguments];
  std::fill_n(arguments, count, nullptr);
  Temporaries made;
  const c10::StorageImpl* storages[kMostArguments];
  const auto storage_now = [&](const Output& output) {
    return storage_of(*unwrap(arguments[output.position]).unsafeGetTensorImpl());
  };
  for (const Output& output : outputs) {
    arguments[output.position] = made.keep(
        output.make
            ? py::checked(PyObject_Vectorcall(output.make.get(), values, signature_.positional,
                                              signature_.keywords.get()))
            : new_tensor_like(*unwrap(values[output.like]).unsafeGetTensorImpl()));
    storages[output.position] = storage_now(output);
  }
  for (size_t at = 0, next = 0; at < count; ++at) {
    if (arguments[at] == nullptr) arguments[at] = values[next++];
  }
  run(backend, arguments, gpu);
  py::Ref result = outputs.size() == 1
                       ? py::Ref::share(arguments[outputs[0].position])
                       : py::checked(PyTuple_New(static_cast<Py_ssize_t>(outputs.size())));
  // The kernel may have pointed an output at other memory, such as an input's.
  bool were_kept = true;
  for (size_t at = 0; at < outputs.size(); ++at) {
    const size_t position = outputs[at].position;
    were_kept &= storage_now(outputs[at]) == storages[position];
    if (outputs.size() > 1) PyTuple_SET_ITEM(result.get(), at, Py_NewRef(arguments[position]));
  }
  if (DLX_UNLIKELY(!were_kept)) return check_result(result, values);
  return result;
}

DLX_NOINLINE py::Ref DirectRoute::check_result(const py::Ref& result,
                                               PyObject* const* values) const {
  c10::SmallVector<const c10::StorageImpl*, 16> storages;
  const auto remember = [&](const c10::TensorImpl& impl) { storages.push_back(storage_of(impl)); };
  for (size_t at = 0; at < signature_.parameters.size(); ++at) each_tensor(values[at], remember);
  const auto is_new_tensor = [&](PyObject* item) {
    if (!is_tensor(item)) return false;
    const c10::TensorImpl& impl = *unwrap(item).unsafeGetTensorImpl();
    // Guard "aliased result"
    if (std::find(storages.begin(), storages.end(), storage_of(impl)) != storages.end())
      return false;
    remember(impl);
    return storage_of(impl) != nullptr;
  };

  const auto& types = signature_.results;
  const auto count = static_cast<Py_ssize_t>(types.size());
  py::Ref normal;
  if (count == 1) {
    normal = normalize(types[0], result.get(), is_new_tensor);
  } else if (count > 1 && PyTuple_CheckExact(result.get()) &&
             PyTuple_GET_SIZE(result.get()) == count) {
    normal = py::checked(PyTuple_New(count));
    for (Py_ssize_t at = 0; normal && at < count; ++at) {
      py::Ref item = normalize(types[at], PyTuple_GET_ITEM(result.get(), at), is_new_tensor);
      if (!item) normal = {};
      if (normal) PyTuple_SET_ITEM(normal.get(), at, item.release());
    }
  }
  if (normal) return normal;
  PyObject* arguments[kMostArguments + 1] = {result.get()};
  std::copy_n(values, signature_.parameters.size(), arguments + 1);
  return py::checked(PyObject_Vectorcall(replay_.get(), arguments, 1 + signature_.positional,
                                         signature_.keywords.get()));
}

py::Ref DirectRoute::call(PyObject* const* args, size_t count, PyObject* keywords) const {
  const compat::LocalKeys thread;
  Guard guard(thread);
  PyObject* values[kMostArguments];
  PyObject* const* given = signature_.bind(args, count, keywords, values);
  if (given == nullptr || !guard.admit_thread()) return {};
  Temporaries normalized;
  PyObject** value = values;
  for (const Parameter& parameter : signature_.parameters) {
    *value = *given++;
    if (parameter.is_plain_tensor && *value != Py_None) {
      if (!guard.admit_tensor(*value)) return {};
    } else {
      py::Ref normal = normalize(parameter.type, *value,
                                 [&](PyObject* item) { return guard.admit_tensor(item); });
      if (!normal) return {};
      *value = normalized.keep(std::move(normal));
    }
    ++value;
  }
  // Guard "no tensors": the dispatcher picks a kernel by other means.
  if (DLX_UNLIKELY(!guard.has_tensors())) return {};
  const std::optional<Backend>& backend = guard.is_on_cpu() ? cpu_ : cuda_;
  if (!backend || !guard.admit_call(backend->watched)) return {};

  const bool bumps = !signature_.mutated.empty() && guard.passes_version_bump();
  if (bumps) {
    for (const size_t at : signature_.mutated) each_tensor(values[at], bump_version);
  }
  // As on the registered route, what the kernel does with torch is not recorded.
  const Excluded below_autograd(thread, bumps && hides_inner_writes_
                                            ? c10::autograd_dispatch_keyset_with_ADInplaceOrView
                                        : guard.passes_autograd() ? c10::autograd_dispatch_keyset
                                                                  : c10::DispatchKeySet());
  std::optional<c10::NoGradGuard> no_grad;
  if (compat::kRunsKernelsWithoutGrad && guard.passes_autograd()) no_grad.emplace();
  if (!signature_.outputs.empty()) return run_with_outputs(*backend, values, guard.gpu());
  py::Ref result = run(*backend, values, guard.gpu());
  if (result.get() == Py_None && signature_.results.empty()) return result;
  return check_result(result, values);
}

}  // namespace torch_dlpack_ext::op
