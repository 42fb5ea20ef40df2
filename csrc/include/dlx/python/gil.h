// Taking and releasing the GIL for a scope.
#pragma once

#include "stable_abi.h"

DLX_BEGIN_NAMESPACE
namespace python {

// Holds the GIL for a scope, whether or not the thread had it.
class GilLock {
 public:
  GilLock() noexcept : state_(PyGILState_Ensure()) {}
  GilLock(const GilLock&) = delete;
  GilLock& operator=(const GilLock&) = delete;
  ~GilLock() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

// Releases the GIL for a scope, and takes it back before an exception leaves that scope.
// Inside a kernel, use Call::release_gil().
class GilRelease {
 public:
  GilRelease() noexcept : state_(PyEval_SaveThread()) {}
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;
  // Python ends a daemon thread here at shutdown, by unwinding.
  ~GilRelease() noexcept(false) { PyEval_RestoreThread(state_); }  // NOLINT(*-allow-exceptions)

 private:
  PyThreadState* state_;
};

}  // namespace python
DLX_END_NAMESPACE
