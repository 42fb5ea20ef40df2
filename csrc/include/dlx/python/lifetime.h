// Letting go of Python objects from a deleter: on any thread, also at shutdown.
#pragma once

#include "object.h"

#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

#include "gil.h"

DLX_BEGIN_NAMESPACE
namespace python {

// Keeps the interpreter from shutting down for a scope, and is false where that is too late.
// A thread that still waits for the GIL when finalisation starts is killed, which aborts the
// process. So an atexit handler lets open guards finish, and then only the GIL's holder gets one.
class ShutdownGuard {
 public:
  ShutdownGuard() noexcept {
    holders_.fetch_add(1);
    granted_ = Py_IsInitialized() != 0 && (!closing_.load() || holds_gil());
  }
  ShutdownGuard(const ShutdownGuard&) = delete;
  ShutdownGuard& operator=(const ShutdownGuard&) = delete;
  ~ShutdownGuard() { holders_.fetch_sub(1); }

  explicit operator bool() const noexcept { return granted_; }

  // Whether the interpreter has begun to shut down.
  static bool is_closing() noexcept { return closing_.load(std::memory_order_relaxed); }

  // Call with the GIL before a guard can be needed.
  static void watch_shutdown() {
    if (DLX_UNLIKELY(!watching_.load(std::memory_order_relaxed))) register_handlers();
  }

 private:
  DLX_COLD static void register_handlers() {
    static PyMethodDef on_exit{"dlx_close", close, METH_NOARGS, nullptr};
    static PyMethodDef on_fork{"dlx_forget_holders", forget_holders, METH_NOARGS, nullptr};
    const Ref atexit = checked(PyImport_ImportModule("atexit"));
    checked(PyObject_CallMethod(atexit.get(), "register", "N", PyCFunction_New(&on_exit, nullptr)));
    const Ref os = checked(PyImport_ImportModule("os"));
    if (const Ref at_fork = optional_attribute(os.get(), "register_at_fork")) {
      const Ref handlers =
          checked(Py_BuildValue("{sN}", "after_in_child", PyCFunction_New(&on_fork, nullptr)));
      checked(PyObject_Call(at_fork.get(), checked(PyTuple_New(0)).get(), handlers.get()));
    }
    watching_.store(true);
  }

  static PyObject* close(PyObject* /*self*/, PyObject* /*unused*/) {
    closing_.store(true);
    // Bounded, so that a finaliser which never returns cannot hang the exit.
    for (int waited_ms = 0; holders_.load() > 0 && waited_ms < 5000; ++waited_ms) {
      const GilRelease unlocked;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    Py_RETURN_NONE;
  }

  static PyObject* forget_holders(PyObject* /*self*/, PyObject* /*unused*/) {
    holders_.store(0);
    Py_RETURN_NONE;
  }

  static inline std::atomic<int> holders_{0};
  static inline std::atomic<bool> closing_{false};
  static inline std::atomic<bool> watching_{false};
  bool granted_;
};

// An owner for Builder that keeps a Python object alive. Made with the GIL; destroyed on any
// thread, at any time. Once the interpreter is shutting down, the reference is left to the exit.
class KeepAlive {
 public:
  KeepAlive() noexcept = default;
  explicit KeepAlive(PyObject* object) {
    ShutdownGuard::watch_shutdown();
    object_ = Ref::share(object).release();
  }
  KeepAlive(KeepAlive&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  KeepAlive(const KeepAlive&) = delete;
  KeepAlive& operator=(const KeepAlive&) = delete;
  KeepAlive& operator=(KeepAlive&&) = delete;
  DLX_INLINE ~KeepAlive() {
    if (object_ != nullptr) drop(object_);
  }

  PyObject* get() const noexcept { return object_; }

 private:
  DLX_NOINLINE static void drop(PyObject* object) noexcept {
    if (const ShutdownGuard alive; alive) {
      const GilLock locked;
      Py_DECREF(object);
    }
  }

  PyObject* object_ = nullptr;
};

}  // namespace python
DLX_END_NAMESPACE
