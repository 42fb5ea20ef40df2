#include "errors.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <new>

namespace torch_dlpack_ext {
namespace {

// Inside a catch block. Our own exceptions are thrown on.
dlx::Error translate(dlx::ErrorKind kind, const char* action) {
  std::string cause;
  try {
    throw;
  } catch (const dlx::Error&) {
    throw;
  } catch (const dlx::python::PythonError&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const c10::OutOfMemoryError& error) {
    kind = dlx::ErrorKind::kMemory;
    cause = error.what_without_backtrace();
  } catch (const c10::Error& error) {
    cause = error.what_without_backtrace();
  } catch (const std::exception& error) {
    cause = error.what();
  }
  // Torch often gives the remedy on the last line.
  std::replace(cause.begin(), cause.end(), '\n', ' ');
  // Only some allocators have an exception type for it.
  for (const char* sign : {"can't allocate memory", "not enough memory", "out of memory"}) {
    if (cause.find(sign) != std::string::npos) kind = dlx::ErrorKind::kMemory;
  }
  return {kind, std::string("torch could not ") + action + ": " + cause};
}

}  // namespace

void rethrow_as(dlx::ErrorKind kind, const char* action) { throw translate(kind, action); }

void rethrow_as_refusal(const char* action, dlx::ErrorKind kind) {
  const dlx::Error error = translate(kind, action);
  if (error.kind() == dlx::ErrorKind::kMemory) raise_error("OutOfMemoryError", error.what());
  throw dlx::Error(error);
}

void rethrow_as_stale() {
  raise_error("StaleTensorError", translate(dlx::ErrorKind::kBuffer, "give the memory").what());
}

void raise_error(const char* name, const std::string& message) {
  using dlx::python::checked;
  const auto errors = checked(PyImport_ImportModule("_torch_dlpack_ext.errors"));
  const auto text = checked(
      PyUnicode_DecodeUTF8(message.data(), static_cast<Py_ssize_t>(message.size()), "replace"));
  PyErr_SetObject(checked(PyObject_GetAttrString(errors.get(), name)).get(), text.get());
  throw dlx::python::PythonError();
}

}  // namespace torch_dlpack_ext
