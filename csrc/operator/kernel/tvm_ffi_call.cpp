#include "tvm_ffi_call.h"

#include <cstring>
#include <utility>
#include <vector>

#include <dlx/python/lifetime.h>

#include "../../table/torch/current_stream.h"
#include "../../table/torch/torch_table.h"
#include "ffi_tensor.h"

namespace torch_dlpack_ext::op {
namespace {

namespace py = dlx::python;

}  // namespace

// Packed values in room that the caller gives, which are released at the end.
class TvmFunction::Arguments {
 public:
  Arguments(const TvmFunction& function, ffi::Any* room)
      : function_(function), first_(room), end_(room) {}
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;
  DLX_INLINE ~Arguments() {
    for (ffi::Any* value = first_; value != end_; ++value) {
      if (value->type == ffi::kTensor && FfiTensor::around(value->object)->recycle()) continue;
      function_.release(*value);
    }
  }

  template <class AccessOf>
  DLX_INLINE bool pack(PyObject* const* values, size_t count, const AccessOf& access_of) {
    for (size_t at = 0; at < count; ++at, ++end_) {
      if (is_tensor(values[at])) {
        end_->object = FfiTensor::create(values[at], access_of(at));
        end_->type = ffi::kTensor;
        end_->padding = 0;
      } else if (!function_.pack(values[at], access_of(at), *end_)) {
        return false;
      }
    }
    return true;
  }

  DLX_INLINE void pass_to(ffi::Function* function, Outcome& outcome) const {
    outcome.code =
        function->call(function, first_, static_cast<int32_t>(end_ - first_), &outcome.result);
  }

 private:
  const TvmFunction& function_;
  ffi::Any* first_;
  ffi::Any* end_;
};

TvmFunction::TvmFunction(const Reader& description)
    : object_(description.object("function")), convert_(description.object("convert")) {
  description.for_each("written", [&](const Reader& at) { written_.set(at.as_number()); });
  PyObject* known = description.optional("abi");
  if (known == nullptr || !Devices::is_tuned(c10::kCPU)) return;
  const Reader abi = description.on(known);
  PyObject* symbols = abi.object("symbols");
  if (PyBytes_Size(symbols) != sizeof(library_)) {
    dlx::fail(dlx::ErrorKind::kValue, "the list of tvm-ffi's symbols does not fit the library");
  }
  std::memcpy(&library_, PyBytes_AS_STRING(symbols), sizeof(library_));
  function_ = reinterpret_cast<ffi::Function*>(description.number("handle"));
  releases_gil_ = description.flag("releases_gil");
  make_array_ = reinterpret_cast<ffi::Function*>(abi.number("array_handle"));
  relay_ = abi.object("relay");
  dtypes_ = abi.object("dtypes");
}

py::Ref TvmFunction::call_object(PyObject* const* values, size_t count) const {
  bool needs_python = false;
  for (size_t at = 0; at < count; ++at) {
    // Tvm-ffi's own call would give such an input a copy of its memory.
    for_each_tensor(values[at], [&](const at::Tensor& tensor) {
      needs_python |= is_lazily_shared(tensor) && !written_[at];
    });
  }
  if (DLX_UNLIKELY(needs_python)) return {};
  py::Ref result = py::checked(PyObject_Vectorcall(object_, values, count, nullptr));
  if (result.get() == Py_None || is_tensor(result.get())) return result;
  return py::checked(PyObject_CallOneArg(convert_, result.get()));
}

DLX_INLINE void TvmFunction::release(const ffi::Any& value) const {
  if (value.type >= ffi::kFirstObject) library_.release(value.object);
}

DLX_NOINLINE bool TvmFunction::pack(PyObject* value, Access access, ffi::Any& out) const {
  out = {};
  if (PyFloat_CheckExact(value)) {
    out.real = PyFloat_AS_DOUBLE(value);
    out.type = ffi::kFloat;
  } else if (PyLong_Check(value)) {
    int overflow = 0;
    out.integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow != 0) return false;
    out.type = PyBool_Check(value) ? ffi::kBool : ffi::kInt;
  } else if (PyUnicode_CheckExact(value)) {
    Py_ssize_t size = 0;
    const char* text = PyUnicode_AsUTF8AndSize(value, &size);
    if (text == nullptr) throw py::PythonError();
    const ffi::Bytes bytes{text, static_cast<size_t>(size)};
    if (library_.make_string(&bytes, &out) != 0) to_python({-1, {}});
  } else if (PyList_CheckExact(value)) {
    return pack_list(value, access, out);
  } else if (value != Py_None) {
    PyObject* packed = PyDict_GetItem(dtypes_, value);
    if (packed == nullptr) return false;
    const auto bits = static_cast<uint32_t>(PyLong_AsUnsignedLong(packed));
    out.dtype = {static_cast<uint8_t>(bits), static_cast<uint8_t>(bits >> 8),
                 static_cast<uint16_t>(bits >> 16)};
    out.type = ffi::kDataType;
  }
  return true;
}

DLX_NOINLINE bool TvmFunction::pack_list(PyObject* list, Access access, ffi::Any& out) const {
  std::vector<ffi::Any> room(PyList_GET_SIZE(list));
  Arguments items(*this, room.data());
  const auto same = [access](size_t /*at*/) { return access; };
  if (!items.pack(PySequence_Fast_ITEMS(list), room.size(), same)) return false;
  Outcome array{};
  items.pass_to(make_array_, array);
  if (array.code != 0) to_python(array);
  out = array.result;
  return true;
}

py::Ref TvmFunction::call_through_abi(PyObject* const* values, size_t count, int gpu) const {
  ffi::Any room[kMostArguments];
  Arguments arguments(*this, room);
  const auto access = [this](size_t at) { return written_[at] ? Access::kWrite : Access::kRead; };
  if (DLX_UNLIKELY(!arguments.pack(values, count, access))) return {};

  const DLDevice device{Devices::gpu_type(), gpu};
  void* stream = gpu < 0 ? nullptr : current_stream(device);
  void* previous_stream = nullptr;
  if (gpu >= 0 &&
      library_.set_stream(device.device_type, device.device_id, stream, &previous_stream) != 0) {
    return to_python({-1, {}});
  }
  const ffi::Allocator allocator = table().raw()->managed_tensor_allocator;
  ffi::Allocator previous_allocator = nullptr;
  library_.set_allocator(allocator, 0, &previous_allocator);

  Outcome outcome{};
  if (releases_gil_) {
    const py::GilRelease unlocked;
    arguments.pass_to(function_, outcome);
  } else {
    arguments.pass_to(function_, outcome);
  }

  if (previous_allocator != allocator) library_.set_allocator(previous_allocator, 0, nullptr);
  if (previous_stream != stream) {
    library_.set_stream(device.device_type, device.device_id, previous_stream, nullptr);
  }
  if (outcome.code == 0 && outcome.result.type == ffi::kNone) return py::Ref::share(Py_None);
  return to_python(outcome);
}

DLX_NOINLINE py::Ref TvmFunction::to_python(const Outcome& outcome) const {
  const ffi::Any& result = outcome.result;
  // The kernel saw a signal, or called Python and left its exception.
  if (PyErr_Occurred() != nullptr) {
    py::PythonError pending;
    if (outcome.code == 0) release(result);
    throw std::move(pending);
  }
  if (outcome.code == 0 && result.type == ffi::kTensor) {
    DLManagedTensorVersioned* managed = nullptr;
    void* tensor = nullptr;
    if (library_.export_tensor(result.object, &managed) == 0) {
      if (table().raw()->managed_tensor_to_py_object_no_sync(managed, &tensor) == 0) {
        release(result);
        return py::Ref::steal(static_cast<PyObject*>(tensor));
      }
      // The table refused the result, but from_dlpack may still take it by a copy.
      PyErr_Clear();
      managed->deleter(managed);
    }
  }
  const py::Ref address = py::checked(PyLong_FromVoidPtr(const_cast<Outcome*>(&outcome)));
  const py::Ref value = py::checked(PyObject_CallOneArg(relay_, address.get()));
  return py::checked(PyObject_CallOneArg(convert_, value.get()));
}

int TvmFunction::relay(void* /*self*/, const ffi::Any* args, int32_t /*count*/,
                       ffi::Any* result) noexcept {
  const auto* outcome = reinterpret_cast<const Outcome*>(args[0].integer);
  if (outcome->code == 0) *result = outcome->result;
  return outcome->code;  // an error still lies in tvm-ffi's own place for this thread
}

}  // namespace torch_dlpack_ext::op
