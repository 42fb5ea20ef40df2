// Preloaded: counts a thread's allocations during one slot call, and makes a chosen one fail.
#include <Python.h>

#include <cerrno>
#include <cstddef>

#include <dlx/core/abi.h>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
extern "C" {
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);
void __libc_free(void*);
}

namespace {

struct Counters {
  long fail_at = -1;
  long requests = 0;
  long unfreed = 0;
};
__attribute__((tls_model("initial-exec"))) thread_local Counters counters;

bool grant() {
  if (counters.requests++ == counters.fail_at) {
    errno = ENOMEM;
    return false;
  }
  ++counters.unfreed;
  return true;
}

int import_and_drop(const DLPackExchangeAPI& table, DLManagedTensorVersioned* managed) {
  void* object = nullptr;
  const int code = table.managed_tensor_to_py_object_no_sync(managed, &object);
  counters.fail_at = -1;
  if (code == 0) Py_DecRef(static_cast<PyObject*>(object));
  return code;
}

int call(const DLPackExchangeAPI& table, char kind, void* argument, long& errors) {
  DLTensor view;
  if (kind == 'b') return table.dltensor_from_py_object_no_sync(argument, &view);
  if (kind == 'i') return import_and_drop(table, static_cast<DLManagedTensorVersioned*>(argument));
  DLManagedTensorVersioned* managed = nullptr;
  const auto count = [](void* calls, const char*, const char*) { ++*static_cast<long*>(calls); };
  int code = kind == 'a' ? table.managed_tensor_allocator(static_cast<DLTensor*>(argument),
                                                          &managed, &errors, count)
                         : table.managed_tensor_from_py_object_no_sync(argument, &managed);
  if (code != 0) return code;
  if (kind == 'r') {
    code = import_and_drop(table, managed);
    if (code == 0) return 0;
  }
  managed->deleter(managed);
  return code;
}

}  // namespace

extern "C" {

void* malloc(size_t bytes) { return grant() ? __libc_malloc(bytes) : nullptr; }
void* calloc(size_t count, size_t bytes) { return grant() ? __libc_calloc(count, bytes) : nullptr; }
void* realloc(void* memory, size_t bytes) {
  return memory == nullptr ? malloc(bytes) : __libc_realloc(memory, bytes);
}
int posix_memalign(void** out, size_t alignment, size_t bytes) {
  *out = grant() ? __libc_memalign(alignment, bytes) : nullptr;
  return *out != nullptr ? 0 : ENOMEM;
}
void free(void* memory) {
  if (memory != nullptr) --counters.unfreed;
  __libc_free(memory);
}
// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)

// `kind` is borrow, export, import, round trip or allocate, by its first letter.
// `out` gets the return code, errors reported, allocations requested, and those left unfreed.
void attempt(const DLPackExchangeAPI* table, char kind, void* argument, long fail_at, long* out) {
  out[1] = 0;
  counters = {fail_at, 0, 0};
  out[0] = call(*table, kind, argument, out[1]);
  counters.fail_at = -1;
  out[2] = counters.requests;
  if (PyErr_Occurred() != nullptr) ++out[1];
  PyErr_Clear();
  out[3] = counters.unfreed;
}
}
