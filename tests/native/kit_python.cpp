// Unit tests of the kit's Python half, against a stub producer. Importing the module runs them.
#include <dlx/python.h>

#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>

#define DOCTEST_CONFIG_IMPLEMENT
#include "foreign.h"

#define CHECK_RAISES(expected, ...) \
  CHECK(raised([&] { static_cast<void>(__VA_ARGS__); }) == (expected))

namespace {

namespace py = dlx::python;
using Api = DLPackExchangeAPI;
constexpr DLDevice kGpu{kDLCUDA, 0};
int stream_object = 0;

// What the stub's slots and methods hand out, and how they behave.
struct Stub : Foreign {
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

struct FreshStub {
  FreshStub() { reset(); }
};

void move_to_gpu() {
  stub->versioned.dl_tensor.device = kGpu;
  eval("device = (2, 0)", Py_file_input);
}

// An instance of a new subclass of `base`, with `table` as an int under the legacy name.
py::Ref with_table(const std::string& base, const Api* table = &kStubTable) {
  const std::string address = std::to_string(reinterpret_cast<uintptr_t>(table));
  return eval("type('T', (" + base + ",), {'__c_dlpack_exchange_api__': " + address + "})()");
}

TEST_CASE_FIXTURE(FreshStub, "lookup follows the type") {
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

TEST_CASE_FIXTURE(FreshStub, "lookup walks the version chain") {
  static Api future = kStubTable;
  future.header = {{2, 0}, const_cast<DLPackExchangeAPIHeader*>(&kStubTable.header)};
  CHECK(py::Table::of(with_table("Protocol", &future).get()).raw() == &kStubTable);
  future.header.prev_api = &future.header;
  CHECK((py::take(with_table("Protocol", &future).get()) && holds("len(calls) == 1")));
  CHECK((stub->exports == 0 && stub->deleted == 1));
}

TEST_CASE_FIXTURE(FreshStub, "the table comes first") {
  const py::Ref object = with_table("Protocol");
  {
    const py::Borrow view(object.get());
    CHECK((view.data<const float>() == stub->values && view.is_read_only()));
    CHECK((stub->borrows == 1 && stub->exports == 0));
    const py::Borrow target(object.get(), dlx::Requirements().writable());
    CHECK((target.data<float>() == stub->values && stub->deleted == 0));
  }
  CHECK(py::take(object.get()).view().rank() == 2);
  CHECK((stub->deleted == 2 && stub->stream_queries == 0 && holds("calls == []")));
}

TEST_CASE_FIXTURE(FreshStub, "missing slots fall back") {
  static Api partial = kStubTable;
  partial.dltensor_from_py_object_no_sync = nullptr;
  const py::Ref object = with_table("Protocol", &partial);
  CHECK((py::Borrow(object.get()).rank() == 2 && stub->exports == 1));
  CHECK_FAILS(kBuffer, "borrow slot", py::Table(&partial).borrow_no_sync(object.get()));
  partial.managed_tensor_from_py_object_no_sync = nullptr;
  CHECK((py::Borrow(object.get()).rank() == 2 && holds("calls == [{'max_version': (1, 3)}]")));
  CHECK(stub->deleted == 2);
}

TEST_CASE_FIXTURE(FreshStub, "legacy producers and capsules") {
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

TEST_CASE_FIXTURE(FreshStub, "refusals") {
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

TEST_CASE_FIXTURE(FreshStub, "a tensor that fails is released") {
  const py::Ref object = with_table("Protocol");
  CHECK_FAILS(kValue, "expected rank 1", py::take(object.get(), dlx::Requirements().rank(1)));
  stub->versioned.flags = dlx::kReadOnly;
  CHECK_FAILS(kBuffer, "read-only", py::Borrow(object.get(), dlx::Requirements().writable()));
  stub->shape[0] = -2;
  CHECK_FAILS(kBuffer, "negative", py::take(object.get()));
  stub->versioned.version.major = 2;
  CHECK_FAILS(kBuffer, "version 2", py::take(object.get()));
  CHECK((stub->exports == 4 && stub->deleted == 4));
}

TEST_CASE_FIXTURE(FreshStub, "import frees once under either convention") {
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

TEST_CASE_FIXTURE(FreshStub, "a call asks for the stream once") {
  const py::Ref object = with_table("Protocol");
  const py::Ref stranger = eval("Protocol()");
  const py::Call call{stranger.get(), object.get()};
  CHECK((call.stream(dlx::kCpu) == nullptr && stub->stream_queries == 0));
  move_to_gpu();
  const py::Borrow own = call.borrow(object.get());
  CHECK((stub->stream_queries == 0 && holds("calls == []")));
  const py::Borrow foreign = call.borrow(stranger.get());
  define("stream", py::checked(PyLong_FromVoidPtr(&stream_object)));
  CHECK(holds("calls[0]['stream'] == stream"));
  CHECK((call.stream(own.device()) == &stream_object && stub->stream_queries == 1));
}

TEST_CASE_FIXTURE(FreshStub, "a call skips NULL, and refuses to borrow it") {
  const py::Ref x = with_table("Protocol");
  const py::Call call{nullptr, x.get()};
  CHECK(call.stream(kGpu) == &stream_object);
  CHECK_FAILS(kType, "got NULL", call.borrow(nullptr));
  CHECK_FAILS(kType, "got NULL", py::take(nullptr));
  CHECK(py::Call{nullptr}.allocate({2}, dlx::dtype_of<float>, dlx::kCpu).view().size(0) == 2);
}

TEST_CASE_FIXTURE(FreshStub, "without the GIL, a call works or fails cleanly") {
  const py::Ref x = with_table("Protocol");
  const py::Call call{x.get()};
  const py::Call without_table{Py_None};
  {
    const auto unlocked = call.release_gil();
    const auto again = call.release_gil();
    CHECK(!py::holds_gil());
    CHECK(call.stream(kGpu) == &stream_object);
    CHECK(without_table.allocate({2}, dlx::dtype_of<float>, dlx::kCpu));
    CHECK_FAILS(kMemory, "the stub is full", call.allocate({2}, dlx::dtype_of<float>, dlx::kCpu));
    CHECK_FAILS(kRuntime, "needs the GIL", call.borrow(x.get()));
    CHECK_FAILS(kRuntime, "needs the GIL", call.result({}));
  }
  CHECK(call.borrow(x.get()).rank() == 2);
  const auto throw_without_gil = [&] {
    const auto unlocked = without_table.release_gil();
    without_table.stream(kGpu);
  };
  CHECK_RAISES("BufferError", throw_without_gil());
}

TEST_CASE_FIXTURE(FreshStub, "an immutable framework's array is not writable") {
  const py::Ref x = eval("type('jaxlib.Array', (Protocol,), {})()");
  CHECK_FAILS(kBuffer, "immutable", py::Borrow(x.get(), dlx::Requirements().writable()));
  CHECK_FAILS(kBuffer, "immutable", py::take(x.get(), dlx::Requirements().writable()));
  CHECK(!py::Borrow(eval("Legacy()").get(), dlx::Requirements().writable()).is_read_only());
}

TEST_CASE_FIXTURE(FreshStub, "a take of device data exchanges streams") {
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

TEST_CASE_FIXTURE(FreshStub, "a take keeps the tables export") {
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

TEST_CASE_FIXTURE(FreshStub, "a published table lets no exception out") {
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
  CHECK((py::PythonError().matches(PyExc_MemoryError) && stub->deleted == 0));
}

// Raises in Python from the two slots that may be called without the GIL.
struct Raising : Throwing {
  [[noreturn]] static void raise() {
    const py::GilLock locked;
    eval("1 / 0");
    std::abort();
  }
  static dlx::Tensor allocate(const DLTensor& /*prototype*/) { raise(); }
  static void* current_stream(DLDevice /*device*/) { raise(); }
};

TEST_CASE_FIXTURE(FreshStub, "a python error on a foreign thread") {
  // From here on, PyGILState_Check() says yes on every thread.
  PyThreadState* own = PyThreadState_Get();
  Py_EndInterpreter(Py_NewInterpreter());
  PyThreadState_Swap(own);
  bool held = true;
  int codes = 0;
  {
    const py::GilRelease unlocked;
    std::thread([&] {
      held = py::holds_gil();
      const Api& table = py::kTable<Raising>;
      void* stream = nullptr;
      DLManagedTensorVersioned* made = nullptr;
      codes += table.current_work_stream(kDLCUDA, 0, &stream);
      codes += table.managed_tensor_allocator(&stub->legacy.dl_tensor, &made, nullptr, nullptr);
    }).join();
  }
  CHECK((codes == -2 && !held && py::holds_gil()));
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

TEST_CASE_FIXTURE(FreshStub, "the protocol helper orders streams") {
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
    PyModule_AddIntConstant(module.get(), "exit_code", doctest::Context().run());
    return module;
  });
}
