// Unit tests of the kit's Python half, against a stub producer. Importing the module runs them.
#include <dlx/python.h>

#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>

#include "check.h"

#define CHECK_RAISES(expected, ...) \
  CHECK(raised([&] { static_cast<void>(__VA_ARGS__); }) == (expected))

namespace {

namespace py = dlx::python;
using Api = DLPackExchangeAPI;
constexpr DLDevice kGpu{kDLCUDA, 0};
int stream_object = 0;

// What the stub's slots and methods hand out, and how they behave.
struct Stub : check::Foreign {
  const char* refusal = nullptr;  // the exception that the table's exports raise
  bool import_fails = false;
  bool frees_on_failure = false;
  int exports = 0;
  int borrows = 0;
  int stream_queries = 0;
};
std::unique_ptr<Stub> stub;
PyObject* scope = nullptr;

py::Ref eval(const std::string& code, int start = Py_eval_input) {
  return py::checked(PyRun_String(code.c_str(), start, scope, scope));
}
bool holds(const std::string& code) { return eval(code).get() == Py_True; }
void define(const char* name, const py::Ref& value) {
  PyDict_SetItemString(scope, name, value.get());
}

// The name of the Python exception that `action` ends in. `error` is the exception itself.
template <class Action>
std::string raised(const Action& action) {
  if (py::Ref::steal(py::guard([&] { return action(), py::Ref::share(Py_None); }))) return "";
  PyObject* parts[3];
  PyErr_Fetch(&parts[0], &parts[1], &parts[2]);
  PyErr_NormalizeException(&parts[0], &parts[1], &parts[2]);
  const py::Ref owned[] = {py::Ref::steal(parts[0]), py::Ref::steal(parts[1]),
                           py::Ref::steal(parts[2])};
  define("error", owned[1]);
  return Py_TYPE(parts[1])->tp_name;
}

int refuse() {
  const py::Ref error = eval(stub->refusal);
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(error.get()));
  if (error.get() != Py_None) PyErr_SetObject(type, error.get());
  return -1;
}

const Api kStubTable{{dlx::kVersion, nullptr},
                     [](DLTensor*, DLManagedTensorVersioned**, void* context,
                        void (*set_error)(void*, const char*, const char*)) {
                       set_error(context, "MemoryError", "the stub is full");
                       return -1;
                     },
                     [](void*, DLManagedTensorVersioned** out) {
                       if (stub->refusal != nullptr) return refuse();
                       ++stub->exports;
                       *out = &stub->versioned;
                       return 0;
                     },
                     [](DLManagedTensorVersioned* managed, void** out) {
                       if (!stub->import_fails) {
                         *out = py::to_capsule(dlx::Tensor::adopt(managed)).release();
                         return 0;
                       }
                       if (stub->frees_on_failure) managed->deleter(managed);
                       PyErr_SetString(PyExc_BufferError, "no import");
                       return -1;
                     },
                     [](void*, DLTensor* out) {
                       if (stub->refusal != nullptr) return refuse();
                       ++stub->borrows;
                       *out = stub->versioned.dl_tensor;
                       return 0;
                     },
                     [](DLDeviceType, int32_t, void** out) {
                       ++stub->stream_queries;
                       *out = &stream_object;
                       return 0;
                     }};

PyObject* stub_capsule(PyObject* /*module*/, PyObject* versioned) {
  return py::guard([&] {
    return versioned == Py_True
               ? py::to_capsule(dlx::Tensor::adopt(&stub->versioned))
               : py::to_capsule(dlx::Tensor::adopt(&stub->legacy), dlx::Format::kLegacy);
  });
}

constexpr const char* kPrelude = R"(
calls, device = [], (1, 0)
class Protocol:
    def __dlpack_device__(self): return device
    def __dlpack__(self, **options):
        calls.append(options)
        return capsule(True)
class Legacy(Protocol):
    def __dlpack__(self, stream=None): return capsule(False)
class Failing(Protocol):
    def __dlpack__(self, **options): raise KeyError("second")
def final():
    error = BufferError("final")
    error.dlpack_final = True
    return error
)";

void reset() {
  stub = std::make_unique<Stub>();
  eval(kPrelude, Py_file_input);
}

void move_to_gpu() {
  stub->versioned.dl_tensor.device = kGpu;
  eval("device = (2, 0)", Py_file_input);
}

// An instance of a new subclass of `base`, with `table` as an int under the legacy name.
py::Ref with_table(const std::string& base, const Api* table = &kStubTable) {
  const std::string address = std::to_string(reinterpret_cast<uintptr_t>(table));
  return eval("type('T', (" + base + ",), {'__c_dlpack_exchange_api__': " + address + "})()");
}

void lookup_follows_the_type() {
  static_assert(sizeof(py::Table) == sizeof(void*));
  static Api other = kStubTable;
  const py::Ref object = with_table("Protocol");
  define("x", object);
  define("other", py::checked(PyCapsule_New(&other, "dlpack_exchange_api", nullptr)));
  CHECK(py::Table::of(object.get()).raw() == &kStubTable);
  eval("type(x).__dlpack_c_exchange_api__ = other", Py_file_input);
  CHECK(py::Table::of(object.get()).raw() == &other);
  CHECK(py::Table::of(with_table("type(x)").get()).raw() == &kStubTable);
  eval("x = Protocol(); x.__dlpack_c_exchange_api__ = other", Py_file_input);
  CHECK(!py::Table::of(eval("x").get()));
  for (const std::string bad : {"0", "-1", "'text'", "__import__('datetime').datetime_CAPI"}) {
    const py::Ref broken = eval("type('T', (), {'__dlpack_c_exchange_api__': " + bad + "})()");
    CHECK_RAISES("ValueError", py::Table::of(broken.get()));
  }
}

void lookup_walks_the_version_chain() {
  static Api future = kStubTable;
  future.header = {{2, 0}, const_cast<DLPackExchangeAPIHeader*>(&kStubTable.header)};
  CHECK(py::Table::of(with_table("Protocol", &future).get()).raw() == &kStubTable);
  future.header.prev_api = &future.header;
  CHECK(py::take(with_table("Protocol", &future).get()) && holds("len(calls) == 1"));
  CHECK(stub->exports == 0 && stub->deleted == 1);
}

void the_table_comes_first() {
  const py::Ref object = with_table("Protocol");
  {
    const py::Borrow view(object.get());
    CHECK(view.data<const float>() == stub->values && view.is_read_only());
    CHECK(stub->borrows == 1 && stub->exports == 0);
    const py::Borrow target(object.get(), dlx::Requirements().writable());
    CHECK(target.data<float>() == stub->values && stub->deleted == 0);
  }
  CHECK(py::take(object.get()).view().rank() == 2);
  CHECK(stub->deleted == 2 && stub->stream_queries == 0 && holds("calls == []"));
}

void missing_slots_fall_back() {
  static Api partial = kStubTable;
  partial.dltensor_from_py_object_no_sync = nullptr;
  const py::Ref object = with_table("Protocol", &partial);
  CHECK(py::Borrow(object.get()).rank() == 2 && stub->exports == 1);
  CHECK_FAILS(kBuffer, "borrow slot", py::Table(&partial).borrow_no_sync(object.get()));
  partial.managed_tensor_from_py_object_no_sync = nullptr;
  CHECK(py::Borrow(object.get()).rank() == 2 && holds("calls == [{'max_version': (1, 3)}]"));
  CHECK(stub->deleted == 2);
}

void legacy_producers_and_capsules() {
  CHECK(py::take(eval("Legacy()").get()).format() == dlx::Format::kLegacy);
  for (const char* code : {"capsule(True)", "capsule(False)"}) {
    const py::Ref capsule = eval(code);
    CHECK(py::take(capsule.get()).view().size(1) == 3);
    CHECK_FAILS(kValue, "already been consumed", py::take(capsule.get()));
    eval(code);
  }
  CHECK(stub->deleted == 5);
  CHECK_FAILS(kType, "got list", py::take(eval("[1]").get()));
}

void refusals() {
  const auto both_routes = [](const char* base, const char* expected, const char* about_error) {
    const py::Ref object = with_table(base);
    CHECK_RAISES(expected, py::take(object.get()));
    CHECK(holds(about_error));
    CHECK_RAISES(expected, py::Borrow(object.get()));
    CHECK(holds(about_error));
  };
  stub->refusal = "BufferError('first')";
  both_routes("Protocol", "", "len(calls) > 0");
  both_routes("Failing", "KeyError", "str(error.__cause__) == 'first'");
  both_routes("object", "BufferError", "str(error) == 'first'");
  stub->refusal = "final()";
  both_routes("Protocol", "BufferError", "len(calls) == 2");
  stub->refusal = "TypeError('no')";
  both_routes("Protocol", "TypeError", "len(calls) == 2");
  stub->refusal = "None";
  both_routes("Protocol", "RuntimeError", "'without setting an exception' in str(error)");
  CHECK(stub->deleted == 2);
}

void a_tensor_that_fails_is_released() {
  const py::Ref object = with_table("Protocol");
  CHECK_FAILS(kValue, "expected rank 1", py::take(object.get(), dlx::Requirements().rank(1)));
  stub->versioned.flags = dlx::kReadOnly;
  CHECK_FAILS(kBuffer, "read-only", py::Borrow(object.get(), dlx::Requirements().writable()));
  stub->shape[0] = -2;
  CHECK_FAILS(kBuffer, "negative", py::take(object.get()));
  stub->versioned.version.major = 2;
  CHECK_FAILS(kBuffer, "version 2", py::take(object.get()));
  CHECK(stub->exports == 4 && stub->deleted == 4);
}

void import_frees_once_under_either_convention() {
  const py::Table table(&kStubTable);
  py::Ref object = table.import_no_sync(dlx::Tensor::adopt(&stub->legacy));
  CHECK(stub->deleted == 0);
  object = {};
  CHECK(stub->deleted == 1);
  stub->import_fails = true;
  for (const bool frees : {false, true}) {
    stub->frees_on_failure = frees;
    stub->deleted = 0;
    CHECK_RAISES("BufferError", table.import_no_sync(dlx::Tensor::adopt(&stub->versioned)));
    CHECK(stub->deleted == 1);
  }
  CHECK_FAILS(kMemory, "the stub is full", table.allocate(stub->legacy.dl_tensor));
}

void a_call_asks_for_the_stream_once() {
  const py::Ref object = with_table("Protocol");
  const py::Ref stranger = eval("Protocol()");
  const py::Call call{stranger.get(), object.get()};
  CHECK(call.stream(dlx::kCpu) == nullptr && stub->stream_queries == 0);
  move_to_gpu();
  const py::Borrow own = call.borrow(object.get());
  CHECK(stub->stream_queries == 0 && holds("calls == []"));
  const py::Borrow foreign = call.borrow(stranger.get());
  define("stream", py::checked(PyLong_FromVoidPtr(&stream_object)));
  CHECK(holds("calls[0]['stream'] == stream"));
  CHECK(call.stream(own.device()) == &stream_object && stub->stream_queries == 1);
}

void a_take_of_device_data_exchanges_streams() {
  move_to_gpu();
  const py::Ref object = with_table("Protocol");
  py::take(object.get(), {}, py::Stream::no_sync());
  CHECK(holds("calls == []"));
  py::take(object.get());
  py::take(eval("Protocol()").get(), {}, py::Stream::no_sync());
  CHECK(holds("[call['stream'] for call in calls] == [1, -1]"));
  const py::Ref table_only = with_table("object");
  CHECK_FAILS(kBuffer, "another stream", py::take(table_only.get()));
  CHECK(py::take(table_only.get(), {}, py::Stream::native(&stream_object)));
  CHECK(stub->deleted == stub->exports + 2);
}

void a_take_keeps_the_tables_export() {
  move_to_gpu();
  stub->legacy.dl_tensor.device = kGpu;
  const py::Ref legacy = with_table("Legacy");
  CHECK(py::take(legacy.get()).format() == dlx::Format::kVersioned);
  stub->legacy.dl_tensor.byte_offset += 4;  // as if the protocol had made a copy
  CHECK(py::take(legacy.get()).format() == dlx::Format::kLegacy);
  eval("class Strict(Protocol):\n def __dlpack__(self, **_): raise BufferError", Py_file_input);
  const py::Ref strict = with_table("Strict");
  CHECK(py::take(strict.get(), {}, py::Stream::native(&stream_object)));
  CHECK_RAISES("BufferError", py::take(strict.get()));
  CHECK(stub->deleted == stub->exports + 2);
}

// Throws something that is not the kit's from every function.
struct Throwing : py::ProducerBase {
  static dlx::Tensor export_tensor(PyObject* /*object*/) { throw std::logic_error("export"); }
  static void borrow(PyObject* /*object*/, DLTensor& /*out*/) { throw 7; }  // NOLINT(*-baseclass)
  static py::Ref wrap(const dlx::View& /*view*/) { throw std::bad_alloc(); }
  static void adopt(PyObject* /*object*/, dlx::Tensor /*tensor*/) noexcept {}
  static dlx::Tensor allocate(const DLTensor& /*prototype*/) { throw std::logic_error("full"); }
  static void* current_stream(DLDevice /*device*/) { throw std::logic_error("stream"); }
};

void a_published_table_lets_no_exception_out() {
  py::publish<Throwing>(reinterpret_cast<PyTypeObject*>(eval("Protocol").get()));
  CHECK(holds("type(Protocol.__c_dlpack_exchange_api__) is int"));
  const py::Ref object = eval("Protocol()");
  const py::Table table = py::Table::of(object.get());
  CHECK_RAISES("RuntimeError", table.export_no_sync(object.get()));
  CHECK_RAISES("RuntimeError", table.borrow_no_sync(object.get()));
  CHECK_RAISES("RuntimeError", table.current_stream(kGpu));
  CHECK_FAILS(kRuntime, "full", table.allocate(stub->legacy.dl_tensor));
  void* out = nullptr;
  CHECK(table.raw()->managed_tensor_to_py_object_no_sync(&stub->versioned, &out) == -1);
  CHECK(py::PythonError().matches(PyExc_MemoryError) && stub->deleted == 0);
}

// Raises in Python from the two slots that may be called without the GIL.
struct Raising : Throwing {
  [[noreturn]] static void raise() {
    const py::detail::GilLock locked;
    eval("1 / 0");
    std::abort();
  }
  static dlx::Tensor allocate(const DLTensor& /*prototype*/) { raise(); }
  static void* current_stream(DLDevice /*device*/) { raise(); }
};

void a_python_error_on_a_foreign_thread() {
  // From here on, PyGILState_Check() says yes on every thread.
  PyThreadState* own = PyThreadState_Get();
  Py_EndInterpreter(Py_NewInterpreter());
  PyThreadState_Swap(own);
  bool held = true;
  int codes = 0;
  {
    const py::detail::GilRelease unlocked;
    std::thread([&] {
      held = py::detail::holds_gil();
      const Api& table = py::kTable<Raising>;
      void* stream = nullptr;
      DLManagedTensorVersioned* made = nullptr;
      codes += table.current_work_stream(kDLCUDA, 0, &stream);
      codes += table.managed_tensor_allocator(&stub->legacy.dl_tensor, &made, nullptr, nullptr);
    }).join();
  }
  CHECK(codes == -2 && !held && py::detail::holds_gil());
}

struct OnDevice : py::ProducerBase {
  static dlx::Tensor export_tensor(PyObject* /*object*/) {
    ++stub->exports;
    return dlx::Tensor::adopt(&stub->versioned);
  }
  static void make_ready(PyObject* /*object*/, DLDevice /*device*/, void* stream) {
    eval("calls.append(" + std::to_string(reinterpret_cast<uintptr_t>(stream)) + ")");
  }
};

void the_protocol_helper_orders_streams() {
  static PyMethodDef method = py::dlpack_method<OnDevice>();
  define("dlpack", py::checked(PyCFunction_New(&method, Py_None)));
  move_to_gpu();
  eval("[dlpack(stream=stream) for stream in (None, -1, 1, 2, 4096)]");
  CHECK(holds("calls == [0, 0, 2, 4096]"));
  CHECK_RAISES("ValueError", eval("dlpack(stream=0)"));
  CHECK_RAISES("BufferError", eval("dlpack(copy=True)"));
  CHECK(stub->deleted == stub->exports);
}

PyMethodDef methods[] = {{"capsule", stub_capsule, METH_O, nullptr}, {}};
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "kit_python", nullptr, -1, methods, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit_kit_python() {
  return py::guard([] {
    py::Ref module = py::checked(PyModule_Create(&definition));
    scope = PyModule_GetDict(module.get());
    for (const auto test :
         {lookup_follows_the_type, lookup_walks_the_version_chain, the_table_comes_first,
          missing_slots_fall_back, legacy_producers_and_capsules, refusals,
          a_tensor_that_fails_is_released, import_frees_once_under_either_convention,
          a_call_asks_for_the_stream_once, a_take_of_device_data_exchanges_streams,
          a_take_keeps_the_tables_export, a_python_error_on_a_foreign_thread,
          a_published_table_lets_no_exception_out, the_protocol_helper_orders_streams}) {
      reset();
      test();
    }
    PyModule_AddIntConstant(module.get(), "passed", check::passed);
    return module;
  });
}
