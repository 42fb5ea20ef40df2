// The Python tensor behind an export, listed so that cycles through it can be found.
#pragma once

#include "compat.h"

#include <optional>
#include <utility>

#include <dlx/python/lifetime.h>

namespace torch_dlpack_ext {

// The engine calls Python by taking the GIL again, so the cheap test clears most other callers.
DLX_INLINE bool is_in_backward() {
  return DLX_UNLIKELY(PyThreadState_Get()->gilstate_counter > 1) &&
         torch::autograd::get_current_graph_task_id() != -1;
}

// The GIL guards the list. Without one there is no list, and no search for cycles.
struct HeldSource {
  PyObject* tensor = nullptr;  // NULL once a cycle has been broken
  // The storage that owns this hold, if one does. Weak, because another thread may be freeing that
  // storage while it waits for the GIL.
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> holder;
  bool began_in_backward = false;
  HeldSource* previous = nullptr;
  HeldSource* next = nullptr;

  static inline HeldSource* first = nullptr;

  static HeldSource* create(PyObject* tensor) {
    auto* held = spare_ != nullptr ? std::exchange(spare_, spare_->next) : new HeldSource;
    *held = {Py_NewRef(tensor), std::nullopt, is_in_backward(), nullptr, first};
#ifndef Py_GIL_DISABLED
    if (first != nullptr) first->previous = held;
    first = held;
#endif
    return held;
  }

  // On any thread. Once the process is ending, the tensor is left to the exit.
  static void destroy(void* source) noexcept {
    const dlx::python::ShutdownGuard alive;
    if (!alive) return;
    const dlx::python::GilLock locked;
    auto* held = static_cast<HeldSource*>(source);
    const auto tensor = dlx::python::Ref::steal(held->tensor);
#ifdef Py_GIL_DISABLED
    delete held;
#else
    (held->previous != nullptr ? held->previous->next : first) = held->next;
    if (held->next != nullptr) held->next->previous = held->previous;
    held->holder.reset();
    held->next = std::exchange(spare_, held);
#endif
  }

 private:
  static inline HeldSource* spare_ = nullptr;
};

}  // namespace torch_dlpack_ext
