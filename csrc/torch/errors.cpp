#include "errors.h"

#include <c10/util/Exception.h>

#include <new>
#include <string>

namespace torch_dlpack_ext {

void rethrow_as(dlx::ErrorKind kind, const char* action) {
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
  cause = cause.substr(0, cause.find('\n'));
  // Only some allocators have an exception type for it.
  for (const char* sign : {"can't allocate memory", "not enough memory", "out of memory"}) {
    if (cause.find(sign) != std::string::npos) kind = dlx::ErrorKind::kMemory;
  }
  dlx::fail(kind, "torch could not ", action, ": ", cause);
}

}  // namespace torch_dlpack_ext
