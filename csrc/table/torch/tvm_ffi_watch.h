// Notices that the program has imported tvm-ffi. That imports torch first, so the loader is nearly
// always too early. An export is the first that we hear of a kernel's call.
#pragma once

#include <dlx/python/guard.h>

#include <atomic>

#include "untraced.h"

namespace torch_dlpack_ext {

// Every function needs the GIL.
class TvmFfiWatch {
 public:
  // `notify` is called while sys.modules has tvm-ffi, until it returns True.
  static void start(PyObject* notify) {
    modules_ = Py_NewRef(PyImport_GetModuleDict());
    seen_ = -1;
    notify_ = Py_NewRef(notify);
  }

  DLX_INLINE static void look() noexcept {
    if (notify_.load(std::memory_order_relaxed) != nullptr &&
        DLX_UNLIKELY(PyDict_GET_SIZE(modules_) != seen_.load(std::memory_order_relaxed))) {
      look_closer();
    }
  }

 private:
  DLX_COLD static void look_closer() noexcept {
    if (PyErr_Occurred() != nullptr) return;
    const Py_ssize_t count = PyDict_GET_SIZE(modules_);
    if (PyDict_GetItemString(modules_, "tvm_ffi") == nullptr) {
      seen_ = count;
    } else if (PyObject* notify = notify_.exchange(nullptr)) {
      const auto is_done =
          dlx::python::Ref::steal(dlx::python::guard([&] { return call_untraced(notify); }));
      if (is_done.get() != Py_True) notify_ = notify;
      // The export cannot fail for this, so an interrupt is raised again later.
      if (!is_done && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) != 0) PyErr_SetInterrupt();
      PyErr_Clear();
    }
  }

  static inline std::atomic<PyObject*> notify_{nullptr};
  static inline std::atomic<Py_ssize_t> seen_{-1};
  static inline PyObject* modules_ = nullptr;
};

}  // namespace torch_dlpack_ext
