// Tensor.__dlpack__ and torch.utils.dlpack.to_dlpack. Torch's own keep the last word on arguments,
// refusals and streams.
#include "conversions.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include <dlx/python/protocol.h>

#include "../torch/aten_path.h"
#include "../torch/current_stream.h"
#include "../torch/export.h"
#include "../torch/import.h"
#include "copy.h"
#include "native_method.h"
#include "torch_function.h"

namespace torch_dlpack_ext::binding {
namespace {

// The order of the method's state: each keyword's name, or None where this torch lacks it.
// The default of `stream` follows them, and then whether we know what the original does.
enum Keyword : uint8_t { kStream, kMaxVersion, kDevice, kCopy, kReadOnly, kKeywordCount };
constexpr int kDefaultStream = kKeywordCount;
constexpr int kIsKnown = kKeywordCount + 1;

struct TorchRequest {
  py::ExportRequest standard;
  bool read_only = false;
  bool moves = false;     // asks for another device
  bool is_plain = false;  // a valid request for the memory where it lies

  bool copies() const { return standard.copy.value_or(moves); }
};

// The original also takes other forms. Whether it will copy or move must still be known.
DLX_COLD py::ExportRequest read_placement(PyObject* dl_device, PyObject* copy) {
  auto request = py::ExportRequest::read_loosely(nullptr, nullptr, dl_device, nullptr)
                     .value_or(py::ExportRequest());
  if (copy == Py_True || copy == Py_False) request.copy = copy == Py_True;
  return request;
}

DLX_INLINE TorchRequest read_request(const MethodCall& call, c10::Device device) {
  PyObject* names[kKeywordCount];
  PyObject* values[kKeywordCount] = {};
  for (int at = 0; at < kKeywordCount; ++at) {
    PyObject* name = PyTuple_GET_ITEM(call.method.state, at);
    names[at] = name == Py_None ? nullptr : name;
  }
  // The versions that know only `stream` also take it by position.
  const bool positional = call.count() == 2 && names[kMaxVersion] == nullptr && !call.keywords;
  if (positional) values[kStream] = call.args[1];
  if (call.count() != (positional ? 2 : 1) ||
      py::match_keywords(call.args + 1, call.keywords, names, values) != nullptr) {
    return {};
  }
  const auto [stream, max_version, dl_device, copy, read_only] = values;
  const auto exact = py::ExportRequest::read(stream, max_version, dl_device, copy);
  TorchRequest request{exact ? *exact : read_placement(dl_device, copy), read_only == Py_True};
  const py::ExportRequest& standard = request.standard;
  request.moves = standard.device && !dlx::same(*standard.device, Devices::to_dlpack(device));
  request.is_plain = exact && !request.moves && standard.copy != true &&
                     (request.read_only ? standard.format == dlx::Format::kVersioned
                                        : read_only == nullptr || read_only == Py_False);
  return request;
}

// Does what the original would for the stream. False where only the original knows what that is.
bool order_streams(const MethodCall& call, py::ExportRequest request, c10::Device device) {
  PyObject*& stream = request.stream;
  if (device.is_cpu()) return !py::is_given(stream);
  if (!device.is_cuda() || Devices::count(c10::kCUDA) == 0 ||
      c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice() != device) {
    return false;
  }
  if (stream == nullptr) stream = PyTuple_GET_ITEM(call.method.state, kDefaultStream);
  if (stream == Py_None && !compat::kNoStreamIsTheDefault) return true;
  std::optional<void*> consumer;
  try {
    consumer = request.stream_on(Devices::to_dlpack(device));
  } catch (const std::exception&) {
    return false;  // the original words the error
  }
  const bool is_per_thread = consumer == reinterpret_cast<void*>(2);
  return !consumer || (!is_per_thread && order_after_current(device, *consumer));
}

// Lets the original check and order the stream, on an empty tensor of a dtype that it knows.
DLX_NOINLINE void exchange_streams(const MethodCall& call, c10::Device device) {
  const py::Ref stand_in = to_python(aten::empty({0}, c10::kByte, device));
  std::vector<PyObject*> args = call.arguments();
  args[0] = stand_in.get();
  // A mode has seen this call already, or was to skip it.
  const NoTorchFunction unseen;
  call.original(args);
}

// Inside a catch block. Where torch refuses too, its error stands. It is not asked to copy, since
// that would read memory which may be missing.
[[noreturn]] DLX_COLD void refuse_after_original(const MethodCall& call) {
  std::vector<PyObject*> args = call.arguments();
  for (auto at = static_cast<size_t>(call.count()); at < args.size(); ++at) {
    PyObject* keyword = PyTuple_GET_ITEM(call.keywords, at - call.count());
    if ((PyUnicode_CompareWithASCIIString(keyword, "copy") == 0 && args[at] == Py_True) ||
        (PyUnicode_CompareWithASCIIString(keyword, "dl_device") == 0 && PyTuple_Check(args[at]))) {
      args[at] = Py_None;
    }
  }
  call.original(args);
  throw;
}

// Where torch's own capsules do, the last axes get the stride 1 if they have one element. Some
// consumers know a contiguous array by that.
[[maybe_unused]] void rewrite_unused_strides(const DLTensor& exported) {
  for (int32_t axis = exported.ndim - 1; axis >= 0 && exported.shape[axis] < 2; --axis) {
    const_cast<int64_t*>(exported.strides)[axis] = 1;  // const in some copies of the header
  }
}

DLX_INLINE dlx::Tensor export_as_requested(const MethodCall& call, const TorchRequest& request) {
  try {
    const Access access = request.read_only ? Access::kRead : Access::kWrite;
    dlx::Tensor exported = export_tensor(call.args[0], access, request.standard.format);
    if constexpr (compat::kRewritesStrides) rewrite_unused_strides(exported.view().raw());
    return exported;
  } catch (const dlx::Error&) {
    refuse_after_original(call);
  }
}

// The original's capsule would change with the tensor. If it shows the tensor's own memory, this
// gives one of ours in the same form.
py::Ref replace_capsule(const MethodCall& call, py::Ref capsule) {
  if (!PyCapsule_CheckExact(capsule.get())) return capsule;
  DLTensor described;
  Describer::describe(call.args[0], described, Access::kRead);
  const dlx::View own(described);
  dlx::Tensor theirs = py::from_capsule(capsule.get());
  const dlx::View view = theirs.view();
  TorchRequest request{{}, view.is_read_only()};
  request.standard.format = theirs.format();
  const bool is_own_memory = dlx::same(view.device(), own.device()) &&
                             (own.element_count() == 0 || view.address() == own.address());
  return py::to_capsule(is_own_memory ? export_as_requested(call, request) : std::move(theirs),
                        request.standard.format);
}

// The array API standard wants the flag, which torch leaves out.
py::Ref mark_as_copied(py::Ref capsule) {
  constexpr const char* kName = "dltensor_versioned";
  if (PyCapsule_IsValid(capsule.get(), kName) != 0) {
    void* managed = PyCapsule_GetPointer(capsule.get(), kName);
    static_cast<DLManagedTensorVersioned*>(managed)->flags |= dlx::kCopied;
  }
  return capsule;
}

// For a request that copies, that has an unusual form or that is not valid, and for any request if
// the original is not one that we know.
DLX_NOINLINE py::Ref delegate(const MethodCall& call, const TorchRequest& request) {
  const bool copies = request.copies();
  std::vector<PyObject*> args = call.arguments();
  py::Ref resolved;
  try {
    if (copies) resolved = resolve_values(args[0]);
    if (resolved) args[0] = resolved.get();
    DLTensor unused;
    Describer::describe(args[0], unused, Access::kRead);
  } catch (const dlx::Error&) {
    refuse_after_original(call);
  }
  if (copies) return mark_as_copied(call.original(args));
  try {
    return replace_capsule(call, call.original());
  } catch (const py::PythonError& error) {
    if (!request.moves || !error.matches(PyExc_ValueError)) throw;
  }
  raise_error("CopyNeededError", "cannot move the tensor from " + unwrap(args[0]).device().str() +
                                     " to dl_device with copy=False; pass copy=None or copy=True");
}

// Empty where torch has a route of its own (XLA), or an answer of its own: a refusal for the meta
// device, and for a FakeTensor a warning.
DLX_INLINE std::optional<c10::Device> device_to_export_from(const at::Tensor& tensor) {
  if (DLX_UNLIKELY(!tensor.defined())) return std::nullopt;
  const c10::StorageImpl* storage = storage_of(*tensor.unsafeGetTensorImpl());
  const c10::Device device = storage != nullptr ? storage->device() : tensor.device();
  if (!device.is_cpu() && !Devices::dlpack_type(device.type())) return std::nullopt;
  return device;
}

py::Ref dlpack(const MethodCall& call) {
  if (!call.is_direct()) return call.original();
  const at::Tensor& tensor = unwrap(call.args[0]);
  const std::optional<c10::Device> device = device_to_export_from(tensor);
  if (!device || tensor.requires_grad() || tensor.is_conj()) return call.original();
  const TorchRequest request = read_request(call, *device);
  if (DLX_UNLIKELY(!request.is_plain || PyTuple_GET_ITEM(call.method.state, kIsKnown) != Py_True)) {
    py::Ref capsule = delegate(call, request);
    // The original has ordered the stream before its copy, which the consumer must wait for too.
    if (request.copies() && !device->is_cpu()) exchange_streams(call, *device);
    return capsule;
  }
  dlx::Tensor exported = export_as_requested(call, request);
  if (DLX_UNLIKELY(!order_streams(call, request.standard, *device)))
    exchange_streams(call, *device);
  return MethodCall::answer(py::to_capsule(std::move(exported), request.standard.format));
}

py::Ref legacy_to_dlpack(const MethodCall& call);

// Torch also takes the tensor by the keyword `data`.
DLX_COLD py::Ref to_dlpack_by_keyword(const MethodCall& call) {
  if (call.keywords == nullptr) return call.original();
  const py::Ref names = py::checked(PySequence_List(call.keywords));
  const Py_ssize_t at =
      PySequence_Index(names.get(), py::checked(PyUnicode_FromString("data")).get());
  if (at < 0) {
    PyErr_Clear();
    return call.original();
  }
  std::vector<PyObject*> args = call.arguments();
  std::rotate(args.begin(), args.begin() + at, args.begin() + at + 1);
  PySequence_DelItem(names.get(), at);
  const py::Ref others = args.size() > 1 ? py::checked(PyList_AsTuple(names.get())) : py::Ref();
  return legacy_to_dlpack({call.method, args.data(), 1, others.get()});
}

py::Ref legacy_to_dlpack(const MethodCall& call) {
  if (call.count() == 0) return to_dlpack_by_keyword(call);
  if (!is_tensor(call.args[0])) return call.original();
  const std::optional<c10::Device> device = device_to_export_from(unwrap(call.args[0]));
  if (!device) return call.original();
  if (call.count() != 1 || call.keywords != nullptr) {
    return delegate(call, read_request(call, *device));
  }
  return py::to_capsule(export_as_requested(call, {}), dlx::Format::kLegacy);
}

// The state of either function. `parameters` holds the names that the original takes.
py::Ref describe_keywords(PyObject* parameters, PyObject* default_stream, bool is_known) {
  const char* const names[kKeywordCount] = {"stream", "max_version", "dl_device", "copy",
                                            "read_only"};
  py::Ref state = py::checked(PyTuple_New(kIsKnown + 1));
  for (int at = 0; at < kKeywordCount; ++at) {
    const py::Ref name = py::checked(PyUnicode_InternFromString(names[at]));
    const int known = PySequence_Contains(parameters, name.get());
    if (known < 0) throw py::PythonError();
    PyTuple_SET_ITEM(state.get(), at, Py_NewRef(known != 0 ? name.get() : Py_None));
  }
  PyTuple_SET_ITEM(state.get(), kDefaultStream, Py_NewRef(default_stream));
  PyTuple_SET_ITEM(state.get(), kIsKnown, PyBool_FromLong(static_cast<long>(is_known)));
  return state;
}

}  // namespace

PyObject* dlpack_method(PyObject* /*self*/, PyObject* args) {
  PyObject* original = nullptr;
  PyObject* parameters = nullptr;
  PyObject* default_stream = Py_None;
  int is_known = 1;
  if (PyArg_ParseTuple(args, "OO|Op", &original, &parameters, &default_stream, &is_known) == 0) {
    return nullptr;
  }
  return py::guard([&] {
    return NativeMethod::create(NativeMethod::Kind::kMethod, guarded<dlpack>, original,
                                describe_keywords(parameters, default_stream, is_known != 0));
  });
}

PyObject* legacy_to_dlpack_function(PyObject* /*self*/, PyObject* original) {
  return py::guard([&] {
    const py::Ref parameters = py::checked(Py_BuildValue("(ss)", "dl_device", "copy"));
    return NativeMethod::create(NativeMethod::Kind::kFunction, guarded<legacy_to_dlpack>, original,
                                describe_keywords(parameters.get(), Py_None, /*is_known=*/true));
  });
}

}  // namespace torch_dlpack_ext::binding
