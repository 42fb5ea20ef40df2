// Each function calls one slot `calls` times and returns nanoseconds per call, or -1 on failure.
#include <Python.h>

#include <chrono>
#include <cstdint>

#include <dlx/core/abi.h>

#if __has_include(<valgrind/callgrind.h>)
#include <valgrind/callgrind.h>
#endif

namespace {

template <class Step>
double time_calls(int64_t calls, const Step& step) {
  const auto start = std::chrono::steady_clock::now();
  for (int64_t call = 0; call < calls; ++call) {
    if (!step()) return -1;
  }
  const std::chrono::duration<double, std::nano> spent = std::chrono::steady_clock::now() - start;
  return spent.count() / static_cast<double>(calls);
}

bool release(DLManagedTensorVersioned* managed) {
  managed->deleter(managed);
  return true;
}

bool import_and_release(const DLPackExchangeAPI* table, DLManagedTensorVersioned* managed) {
  void* object = nullptr;
  if (table->managed_tensor_to_py_object_no_sync(managed, &object) != 0) return false;
  Py_DECREF(static_cast<PyObject*>(object));
  return true;
}

}  // namespace

extern "C" {

#if __has_include(<valgrind/callgrind.h>)
void start_counting() { CALLGRIND_START_INSTRUMENTATION; }
void write_count() { CALLGRIND_DUMP_STATS; }
#endif

double time_borrow(const DLPackExchangeAPI* table, PyObject* tensor, int64_t calls) {
  DLTensor out;
  return time_calls(calls,
                    [&] { return table->dltensor_from_py_object_no_sync(tensor, &out) == 0; });
}

double time_export(const DLPackExchangeAPI* table, PyObject* tensor, int64_t calls) {
  DLManagedTensorVersioned* out = nullptr;
  return time_calls(calls, [&] {
    return table->managed_tensor_from_py_object_no_sync(tensor, &out) == 0 && release(out);
  });
}

// Foreign memory with the tensor's layout: no table can recognise it as its own.
double time_import(const DLPackExchangeAPI* table, PyObject* tensor, int64_t calls) {
  DLManagedTensorVersioned foreign{dlx::kVersion, nullptr, [](DLManagedTensorVersioned*) {}, 0, {}};
  if (table->dltensor_from_py_object_no_sync(tensor, &foreign.dl_tensor) != 0) return -1;
  return time_calls(calls, [&] { return import_and_release(table, &foreign); });
}

double time_allocate(const DLPackExchangeAPI* table, PyObject* tensor, int64_t calls) {
  DLTensor prototype;
  DLManagedTensorVersioned* out = nullptr;
  if (table->dltensor_from_py_object_no_sync(tensor, &prototype) != 0) return -1;
  const auto ignore = [](void*, const char*, const char*) {};
  return time_calls(calls, [&] {
    return table->managed_tensor_allocator(&prototype, &out, nullptr, ignore) == 0 && release(out);
  });
}

double time_stream(const DLPackExchangeAPI* table, PyObject* tensor, int64_t calls) {
  DLTensor described;
  void* out = nullptr;
  if (table->dltensor_from_py_object_no_sync(tensor, &described) != 0) return -1;
  const DLDevice device = described.device;
  return time_calls(calls, [&] {
    return table->current_work_stream(device.device_type, device.device_id, &out) == 0;
  });
}

double time_round_trip(const DLPackExchangeAPI* table, PyObject* tensor, int64_t calls) {
  DLManagedTensorVersioned* out = nullptr;
  return time_calls(calls, [&] {
    return table->managed_tensor_from_py_object_no_sync(tensor, &out) == 0 &&
           import_and_release(table, out);
  });
}
}
