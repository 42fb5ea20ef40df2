// What the dispatcher has registered for an operator, and whether it still has.
//
// Anyone may register another kernel at any time, from Python or C++, and the dispatcher tells
// nobody. So each call compares the entries that it would pass through. Nothing here keeps an entry
// or a kernel alive: a replaced operator must be free to go.
#pragma once

#include "../dispatcher_internals.h"

#include <atomic>
#include <memory>

#include "../reader.h"

namespace torch_dlpack_ext::op {

// False from the moment at which the operator is deleted. After that, its entries may not be read.
using Liveness = std::shared_ptr<std::atomic<bool>>;
Liveness watch_deletion(const c10::OperatorHandle& handle);

// Whether a watched operator has been deleted since the last time that this was asked.
bool take_deletions() noexcept;

// The operator has `plain` as its kernel for the CPU, and `keyed`, which takes the dispatch keys,
// as the one for autograd. False where torch does not hold them as PythonKernel says.
bool recognise_python_kernels(const c10::OperatorHandle& handle, PyObject* plain, PyObject* keyed);

// The entries that a call with plain tensors of one backend passes through.
class WatchedKernels {
 public:
  WatchedKernels(const c10::OperatorHandle& handle, c10::BackendComponent backend,
                 const Reader& keeper);

  // A tuple for the backend, BackendSelect, ADInplaceOrView and autograd. Each item is None for an
  // entry that passes the call on, a pair of a Python kernel and whether it takes the dispatch
  // keys, or False for anything else.
  dlx::python::Ref describe() const;

  // Has the backend's entry call `replacement`, if it now calls the Python kernel `current`.
  void exchange_kernel(PyObject* current, PyObject* replacement) const;

  DLX_INLINE bool are_unchanged() const noexcept {
    const auto same = [](const Watch& watch) {
      return watch.live->call == watch.call &&
             (watch.function == nullptr || watch.live->functor->function == watch.function);
    };
    return same(watches_[0]) && same(watches_[1]) && same(watches_[2]) && same(watches_[3]);
  }

  DLX_INLINE bool has_same_backend() const noexcept {
    return watches_[0].live->call == watches_[0].call;
  }

  DLX_INLINE bool casts_under(c10::DispatchKeySet active) const {
    return DLX_UNLIKELY((compat::bits_of(active) & compat::bits_of(autocast_keys_)) != 0) &&
           !autocast_->isFallthrough();
  }

 private:
  struct Watch {
    const TableEntry* live;
    void* call;
    PyObject* function;  // NULL unless the kernel is a Python one
  };

  Watch watches_[4] = {};
  c10::DispatchKeySet autocast_keys_;
  const c10::KernelFunction* autocast_;
};

}  // namespace torch_dlpack_ext::op
