#include "ffi_call.h"

#include <c10/util/ScopeExit.h>

#include <cstring>
#include <utility>

#include "../torch/thread_end.h"
#include "../torch/tvm_ffi_watch.h"

namespace torch_dlpack_ext {
namespace {

thread_local const FfiOutcome* relayed = nullptr;

template <size_t kCount>
FfiOutcome call_at_once(ffi::Function* function, const ffi::Any (&arguments)[kCount]) {
  FfiOutcome outcome{};
  outcome.code = function->call(function, arguments, kCount, &outcome.result);
  return outcome;
}

ffi::Any any_of(ffi::Object* object) {
  ffi::Any any{object->type, 0, {}};
  any.object = object;
  return any;
}

// tvm-ffi's Python half converts all errors, and the results that have classes of their own.
DLX_NOINLINE py::Ref ask_tvm_ffi(const FfiOutcome& outcome) {
  static PyObject* const no_arguments = py::checked(PyTuple_New(0)).release();
  relayed = &outcome;
  py::Ref value = py::checked(TvmFfi::own_call(TvmFfi::relay, no_arguments, nullptr));
  if (outcome.has_table && TvmFfi::kind_of(Py_TYPE(value.get())) == TvmFfi::Kind::kContainer) {
    FfiWrapper::of(value.get()).table = published_table;
  }
  return value;
}

// Empty where the table refuses it.
py::Ref import_result(ffi::Object* result) {
  DLManagedTensorVersioned* managed = nullptr;
  void* tensor = nullptr;
  if (TvmFfi::library.export_tensor(result, &managed) != 0) return {};
  if (published_table->managed_tensor_to_py_object_no_sync(managed, &tensor) != 0) {
    PyErr_Clear();
    managed->deleter(managed);
    return {};
  }
  TvmFfi::library.release(result);
  return py::Ref::steal(static_cast<PyObject*>(tensor));
}

// Empty, with the result still owned, for anything else than None, a number, a text or a tensor.
DLX_INLINE py::Ref to_plain_value(const FfiOutcome& outcome) {
  const ffi::Any& result = outcome.result;
  switch (outcome.code == 0 ? result.type : -1) {
    case ffi::kNone:
      return py::Ref::share(Py_None);
    case ffi::kInt:
      return py::checked(PyLong_FromLongLong(result.integer));
    case ffi::kBool:
      return py::Ref::share(result.integer != 0 ? Py_True : Py_False);
    case ffi::kFloat:
      return py::checked(PyFloat_FromDouble(result.real));
    case ffi::kSmallString:
      return py::checked(PyUnicode_DecodeUTF8(result.small, result.small_length, nullptr));
    case ffi::kTensor:
      return outcome.has_table ? import_result(result.object) : py::Ref();
    default:
      return {};
  }
}

// The kernel has seen a signal, or has called Python and left its exception.
DLX_INLINE void throw_pending(const FfiOutcome& outcome) {
  if (DLX_UNLIKELY(PyErr_Occurred() != nullptr)) {
    py::PythonError pending;
    if (outcome.code == 0 && outcome.result.type >= ffi::kFirstObject) {
      TvmFfi::library.release(outcome.result.object);
    }
    throw std::move(pending);
  }
}

py::Ref convert_in_python(const FfiOutcome& outcome, PyObject* convert) {
  py::Ref value = ask_tvm_ffi(outcome);
  if (convert == nullptr) return value;
  return py::checked(PyObject_CallOneArg(convert, value.get()));
}

// For dtypes and devices, of which there are few. Borrowed.
template <class Make>
PyObject* made_once(const py::Ref& key, const Make& make) {
  static PyObject* const known = py::checked(PyDict_New()).release();
  PyObject* value = PyDict_GetItem(known, key.get());
  if (value == nullptr) value = PyDict_SetDefault(known, key.get(), make().get());
  if (value == nullptr) throw py::PythonError();
  return value;
}

py::Ref items_of(ffi::Object* array, PyObject* convert) {
  const int64_t size = call_at_once(TvmFfi::library.size_of_array, {any_of(array)}).result.integer;
  py::Ref list = py::checked(PyList_New(size));
  for (int64_t at = 0; at < size; ++at) {
    FfiOutcome item =
        call_at_once(TvmFfi::library.item_of_array, {any_of(array), {ffi::kInt, 0, {at}}});
    item.has_table = true;
    // Python's own limit stops an array that is nested without end.
    if (Py_EnterRecursiveCall(" in a tvm-ffi array") != 0) throw_pending(item);
    const auto leave = c10::make_scope_exit(Py_LeaveRecursiveCall);
    PyList_SET_ITEM(list.get(), at, to_torch_value(item, convert).release());
  }
  return list;
}

}  // namespace

extern "C" void slot_tp_call_of_kernel(ffi::Function* function, const ffi::Any* args, size_t count,
                                       bool releases_gil, FfiOutcome* outcome) noexcept {
  PyThreadState* const thread = releases_gil ? PyEval_SaveThread() : nullptr;
  // A function of tvm-ffi's ABI throws nothing, but a callback may meet the end of Python.
  error_of([&]() DLX_INLINE_LAMBDA {
    outcome->code = function->call(function, args, static_cast<int32_t>(count), &outcome->result);
    if (thread != nullptr) PyEval_RestoreThread(thread);
  });
}

int relay_outcome(void* /*self*/, const ffi::Any* /*args*/, int32_t /*count*/,
                  ffi::Any* result) noexcept {
  if (relayed->code == 0) *result = relayed->result;
  return relayed->code;  // an error still lies in tvm-ffi's own place for this thread
}

py::Ref to_python(const FfiOutcome& outcome) {
  throw_pending(outcome);
  py::Ref value = to_plain_value(outcome);
  return value ? std::move(value) : ask_tvm_ffi(outcome);
}

py::Ref to_torch_value(const FfiOutcome& outcome, PyObject* convert) {
  throw_pending(outcome);
  if (py::Ref value = to_plain_value(outcome)) return value;
  ffi::Object* object = outcome.result.object;
  const int32_t type = outcome.code == 0 ? outcome.result.type : -1;
  if (convert != nullptr && (type == ffi::kDataType || type == ffi::kDevice)) {
    const auto* bytes = reinterpret_cast<const char*>(&outcome.result);
    return py::Ref::share(made_once(py::checked(PyBytes_FromStringAndSize(bytes, sizeof(ffi::Any))),
                                    [&] { return convert_in_python(outcome, convert); }));
  }
  if (type != ffi::kArray && type != ffi::kString) return convert_in_python(outcome, convert);
  const auto release = c10::make_scope_exit([object] { TvmFfi::library.release(object); });
  if (object->type == ffi::kArray) return items_of(object, convert);
  const ffi::Bytes text = reinterpret_cast<ffi::String*>(object)->text;
  return py::checked(PyUnicode_DecodeUTF8(text.data, static_cast<Py_ssize_t>(text.size), nullptr));
}

py::Ref items_of_ffi_array(PyObject* value) {
  if (std::strcmp(Py_TYPE(value)->tp_name, "Array") != 0) return {};
  TvmFfiWatch::look();
  if (TvmFfi::judge == nullptr) return {};
  const TvmFfi::Kind kind = TvmFfi::kind_of(Py_TYPE(value));
  if (kind != TvmFfi::Kind::kContainer && kind != TvmFfi::Kind::kObject) return {};
  ffi::Object* array = FfiWrapper::of(value).handle;
  return array != nullptr && array->type == ffi::kArray ? items_of(array, nullptr) : py::Ref();
}

bool FfiCall::has_known_items(PyObject* sequence, int depth) {
  // A copy of a list, since judging a class runs Python, and another thread may change it.
  const py::Ref items =
      PyTuple_Check(sequence) ? py::Ref::share(sequence) : py::checked(PyList_AsTuple(sequence));
  bool are_known = depth < kMostNested;
  for (Py_ssize_t at = 0; are_known && at < PyTuple_GET_SIZE(items.get()); ++at) {
    are_known = is_known(PyTuple_GET_ITEM(items.get(), at), depth + 1);
  }
  return are_known;
}

bool FfiCall::pack_object(PyObject* wrapper, bool is_container, ffi::Any& out) {
  const FfiWrapper& object = FfiWrapper::of(wrapper);
  if (object.handle == nullptr) return false;
  out = any_of(object.handle);
  if (!is_container || object.table == nullptr) return true;
  if (object.table != published_table) return false;
  has_table_ = true;
  if (gpu_.device_type != kDLCPU) return true;
  const FfiOutcome found = call_at_once(TvmFfi::library.first_gpu_in, {out});
  if (found.result.type == ffi::kDevice) note_device(found.result.device);
  return found.code == 0;
}

bool FfiCall::pack_other(PyObject* value, Access access, ffi::Any& out, int depth) {
  if (PyUnicode_CheckExact(value)) {
    // PyUnicode_AsUTF8 would leave a second copy in the text for as long as that lives.
    const py::Ref text = py::checked(PyUnicode_AsUTF8String(value));
    const ffi::Bytes bytes{PyBytes_AS_STRING(text.get()),
                           static_cast<size_t>(PyBytes_GET_SIZE(text.get()))};
    if (TvmFfi::library.make_string(&bytes, &out) != 0) return false;
    if (out.type >= ffi::kFirstObject) owned_.push_back(out.object);
    return true;
  }
  const bool is_list = PyList_CheckExact(value);
  switch (const Kind kind = is_list ? Kind::kTuple : TvmFfi::kind_of(Py_TYPE(value))) {
    case Kind::kTuple: {
      const py::Ref items = is_list ? py::checked(PyList_AsTuple(value)) : py::Ref::share(value);
      c10::SmallVector<ffi::Any, 16> packed;
      const auto same = [access](size_t /*at*/) { return access; };
      ffi::Function* make = TvmFfi::library.make_array;
      if (depth == kMostNested ||
          !pack_all(&PyTuple_GET_ITEM(items.get(), 0), PyTuple_GET_SIZE(items.get()), same, packed,
                    depth + 1) ||
          make->call(make, packed.data(), static_cast<int32_t>(packed.size()), &out) != 0) {
        return false;
      }
      owned_.push_back(out.object);
      return true;
    }
    case Kind::kFloat:
      out.type = ffi::kFloat;
      out.real = PyFloat_AS_DOUBLE(value);
      return true;
    case Kind::kObject:
    case Kind::kContainer:
      return pack_object(value, kind == Kind::kContainer, out);
    case Kind::kHolder: {
      static PyObject* const name = py::intern("_tvm_ffi_cached_object");
      const py::Ref held = py::checked(PyObject_GetAttr(value, name));
      return TvmFfi::kind_of(Py_TYPE(held.get())) == Kind::kObject &&
             pack_object(held.get(), false, out);
    }
    case Kind::kConstant: {
      // Two of tvm-ffi's dtypes may have one name.
      static PyObject* const name = py::intern("_tvm_ffi_dtype");
      const py::Ref key =
          py::checked(PyUnicode_Check(value) ? PyObject_GetAttr(value, name) : Py_NewRef(value));
      PyObject* bytes = made_once(key, [&] { return call_untraced(TvmFfi::pack, value); });
      if (bytes == Py_None) return false;
      std::memcpy(&out, PyBytes_AS_STRING(bytes), sizeof(out));
      return true;
    }
    default:
      return false;
  }
}

}  // namespace torch_dlpack_ext
