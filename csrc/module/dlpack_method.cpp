// Tensor.__dlpack__. Torch's own method keeps the last word on arguments, refusals and streams.
#include "functions.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <optional>
#include <vector>

#include <dlx/python/protocol.h>

#include "../torch/export.h"
#include "../torch/import.h"
#include "../torch/stream.h"
#include "native_method.h"

namespace torch_dlpack_ext::binding {
namespace {

namespace py = dlx::python;

// The order of the method's state: each keyword's name, or None where this torch lacks it.
enum Keyword : uint8_t { kStream, kMaxVersion, kDevice, kCopy, kReadOnly, kKeywordCount };

struct ExportRequest {
  PyObject* values[kKeywordCount] = {};
  dlx::Format format = dlx::Format::kLegacy;
  bool is_plain = false;  // a valid request for the memory where it lies
};

DLX_INLINE ExportRequest read_request(const MethodCall& call, c10::Device device) {
  ExportRequest request;
  PyObject* names[kKeywordCount];
  for (int at = 0; at < kKeywordCount; ++at) {
    PyObject* name = PyTuple_GET_ITEM(call.method.state, at);
    names[at] = name == Py_None ? nullptr : name;
  }
  // The versions that know only `stream` also take it by position.
  const bool positional = call.count() == 2 && names[kMaxVersion] == nullptr && !call.keywords;
  if (positional) request.values[kStream] = call.args[1];
  if (call.count() != (positional ? 2 : 1) ||
      py::detail::match_keywords(call.args + 1, call.keywords, names, request.values) != nullptr) {
    return request;
  }
  const auto [stream, max_version, dl_device, copy, read_only] = request.values;
  const std::optional<dlx::Format> format = py::detail::read_format(max_version);
  if (!format || (py::detail::is_given(copy) && copy != Py_False)) return request;
  if (read_only != nullptr && read_only != Py_False &&
      (read_only != Py_True || format != dlx::Format::kVersioned)) {
    return request;
  }
  if (py::detail::is_given(dl_device)) {
    const std::optional<DLDevice> wanted = py::detail::read_device(dl_device);
    if (!wanted || !dlx::same(*wanted, Devices::to_dlpack(device))) return request;
  }
  request.format = *format;
  request.is_plain = true;
  return request;
}

// Whether every torch version would accept `stream` and have nothing to wait for.
bool needs_no_exchange(PyObject* stream, c10::Device device) {
  if (device.is_cpu()) return !py::detail::is_given(stream);
  if (!device.is_cuda() || Devices::count(c10::kCUDA) == 0 ||
      c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice() != device) {
    return false;
  }
  const DLDevice gpu = Devices::to_dlpack(device);
  try {
    const std::optional<void*> wanted = py::detail::read_stream(stream, gpu);
    return !wanted || *wanted == current_stream(gpu);
  } catch (const std::exception&) {
    return false;  // the original words the error
  }
}

// Lets the original check and order the stream, on an empty tensor of a dtype that it knows.
DLX_NOINLINE void exchange_streams(const MethodCall& call) {
  int64_t size = 0;
  const DLTensor empty{nullptr, dlx::kCpu, 1, {kDLUInt, 8, 1}, &size, nullptr, 0};
  auto storage = StoragePtr::reclaim_copy(unwrap(call.args[0]).storage().unsafeGetStorageImpl());
  const py::Ref stand_in = to_python(tensor_on(std::move(storage), empty, c10::kByte));
  std::vector<PyObject*> args = call.arguments();
  args[0] = stand_in.get();
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the state changes below
  const at::impl::PythonTorchFunctionTLS before = at::impl::PythonTorchFunctionTLS::get_state();
  // A mode has seen this call already, or was to skip it.
  at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED);
  PyObject* capsule =
      PyObject_Vectorcall(call.method.original, args.data(), call.count(), call.keywords);
  at::impl::PythonTorchFunctionTLS::set_state(before);
  py::checked(capsule);
}

// Inside a catch block. Where torch refuses too, its error stands. It is not asked to copy, since
// that would read memory which may be missing.
[[noreturn]] DLX_COLD void refuse_after_original(const MethodCall& call) {
  std::vector<PyObject*> args = call.arguments();
  const py::detail::Names& names = py::detail::Names::get();
  for (auto at = static_cast<size_t>(call.count()); at < args.size(); ++at) {
    PyObject* keyword = PyTuple_GET_ITEM(call.keywords, at - call.count());
    if ((PyUnicode_Compare(keyword, names.copy) == 0 && args[at] == Py_True) ||
        (PyUnicode_Compare(keyword, names.dl_device) == 0 && PyTuple_Check(args[at]))) {
      args[at] = Py_None;
    }
  }
  py::checked(PyObject_Vectorcall(call.method.original, args.data(), call.count(), call.keywords));
  throw;
}

DLX_NOINLINE py::Ref delegate(const MethodCall& call, const ExportRequest& request) {
  try {
    DLTensor unused;
    Describer::describe(call.args[0], unused,
                        request.values[kCopy] == Py_True ? Access::kCopy : Access::kRead);
  } catch (const dlx::Error&) {
    refuse_after_original(call);
  }
  return call.original();
}

py::Ref dlpack(const MethodCall& call) {
  if (!call.is_direct()) return call.original();
  PyObject* self = call.args[0];
  const at::Tensor& tensor = unwrap(self);
  const c10::Device device = tensor.defined() ? tensor.device() : c10::Device(c10::kMeta);
  // Torch refuses these, or has a route of its own (XLA).
  if (tensor.requires_grad() || tensor.is_conj() ||
      (!device.is_cpu() && !Devices::dlpack_type(device.type()))) {
    return call.original();
  }
  const ExportRequest request = read_request(call, device);
  if (DLX_UNLIKELY(!request.is_plain)) return delegate(call, request);
  dlx::Tensor exported;
  try {
    const Access access = request.values[kReadOnly] == Py_True ? Access::kRead : Access::kWrite;
    exported = export_tensor(self, access, request.format);
  } catch (const dlx::Error&) {
    refuse_after_original(call);
  }
  if (DLX_UNLIKELY(!needs_no_exchange(request.values[kStream], device))) {
    // A FakeTensor has no storage to stand on.
    if (tensor.storage().device() == device) {
      exchange_streams(call);
    } else {
      call.original();
    }
  }
  return MethodCall::answer(py::to_capsule(std::move(exported), request.format));
}

PyObject* call_dlpack(PyObject* method, PyObject* const* args, size_t count, PyObject* keywords) {
  return py::guard(
      [&] { return dlpack({*reinterpret_cast<NativeMethod*>(method), args, count, keywords}); });
}

}  // namespace

PyObject* dlpack_method(PyObject* /*self*/, PyObject* args) {
  PyObject* original = nullptr;
  PyObject* parameters = nullptr;
  if (PyArg_ParseTuple(args, "OO", &original, &parameters) == 0) return nullptr;
  return py::guard([&] {
    const char* const names[kKeywordCount] = {"stream", "max_version", "dl_device", "copy",
                                              "read_only"};
    py::Ref offered = py::checked(PyTuple_New(kKeywordCount));
    for (int at = 0; at < kKeywordCount; ++at) {
      const py::Ref name = py::checked(PyUnicode_InternFromString(names[at]));
      const int known = PySequence_Contains(parameters, name.get());
      if (known < 0) throw py::PythonError();
      PyTuple_SET_ITEM(offered.get(), at, Py_NewRef(known != 0 ? name.get() : Py_None));
    }
    return NativeMethod::create(call_dlpack, original, std::move(offered));
  });
}

}  // namespace torch_dlpack_ext::binding
