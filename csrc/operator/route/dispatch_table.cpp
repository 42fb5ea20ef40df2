#include "dispatch_table.h"

#include <iterator>
#include <mutex>
#include <unordered_map>

namespace torch_dlpack_ext::op {

namespace {

// The `call` of each entry that holds a Python kernel.
std::atomic<void*> python_call{nullptr};
std::atomic<bool> has_deletions{false};

const c10::KernelFunction& kernel_at(const c10::OperatorHandle& handle, c10::DispatchKeySet keys) {
  return kernels_of(handle)[keys.getDispatchTableIndexForDispatchKeySet()];
}

const TableEntry* entry_at(const c10::OperatorHandle& handle, c10::DispatchKey functionality,
                           c10::BackendComponent backend) {
  const auto keys = c10::DispatchKeySet(functionality) | c10::DispatchKeySet(backend);
  return reinterpret_cast<const TableEntry*>(&kernel_at(handle, keys));
}

// The dispatcher calls it on any thread, with or without the GIL.
class DeletionListener : public c10::OpRegistrationListener {
 public:
  Liveness watch(const c10::OperatorHandle& handle) {
    const std::scoped_lock locked(mutex_);
    Liveness& alive = watched_[kernels_of(handle)];
    if (!alive) alive = std::make_shared<std::atomic<bool>>(true);
    return alive;
  }

  void onOperatorRegistered(const c10::OperatorHandle& /*handle*/) override {}

  void onOperatorDeregistered(const c10::OperatorHandle& handle) override {
    const std::scoped_lock locked(mutex_);
    if (const auto entry = watched_.extract(kernels_of(handle))) {
      entry.mapped()->store(false);
      has_deletions = true;
    }
  }

 private:
  std::mutex mutex_;
  std::unordered_map<const void*, Liveness> watched_;
};

}  // namespace

Liveness watch_deletion(const c10::OperatorHandle& handle) {
  // Never removed, since operators are still deleted while the process ends.
  static const auto [listener, registration] = [] {
    auto made = std::make_unique<DeletionListener>();
    DeletionListener* kept = made.get();
    return std::pair(kept,
                     new c10::RegistrationHandleRAII(
                         c10::Dispatcher::singleton().addRegistrationListener(std::move(made))));
  }();
  return listener->watch(handle);
}

bool take_deletions() noexcept { return has_deletions.exchange(false); }

bool recognise_python_kernels(const c10::OperatorHandle& handle, PyObject* plain, PyObject* keyed) {
  constexpr auto kCpu = c10::BackendComponent::CPUBit;
  const TableEntry& backend = *entry_at(handle, c10::DispatchKey::Dense, kCpu);
  const TableEntry& autograd = *entry_at(handle, c10::DispatchKey::AutogradFunctionality, kCpu);
  const auto holds = [](const TableEntry& entry, PyObject* function, bool takes_keys) {
    return entry.functor != nullptr && entry.functor->function == function &&
           entry.functor->takes_keys == takes_keys;
  };
  if (backend.call != autograd.call || !holds(backend, plain, false) ||
      !holds(autograd, keyed, true)) {
    return false;
  }
  python_call = backend.call;
  return true;
}

WatchedKernels::WatchedKernels(const c10::OperatorHandle& handle, c10::BackendComponent backend,
                               const Reader& keeper)
    : autocast_keys_(c10::getAutocastRelatedKeySetFromBackend(backend)),
      autocast_(&kernel_at(handle, autocast_keys_)) {
  using c10::DispatchKey;
  Watch* watch = watches_;
  for (const DispatchKey key : {DispatchKey::Dense, DispatchKey::BackendSelect,
                                DispatchKey::ADInplaceOrView, DispatchKey::AutogradFunctionality}) {
    const TableEntry* live = entry_at(handle, key, backend);
    const bool is_python = live->call != nullptr && live->call == python_call;
    // The reference keeps the function's address from being reused.
    *watch++ = {live, live->call,
                is_python ? keeper.keep(py::Ref::share(live->functor->function)) : nullptr};
  }
}

void WatchedKernels::exchange_kernel(PyObject* current, PyObject* replacement) const {
  const TableEntry& entry = *watches_[0].live;
  if (entry.call == nullptr || entry.call != python_call || entry.functor->function != current)
    return;
  Py_SETREF(entry.functor->function, Py_NewRef(replacement));
}

py::Ref WatchedKernels::describe() const {
  py::Ref entries = py::checked(PyTuple_New(static_cast<Py_ssize_t>(std::size(watches_))));
  Py_ssize_t at = 0;
  for (const Watch& watch : watches_) {
    const bool passes_on =
        reinterpret_cast<const c10::KernelFunction*>(watch.live)->isFallthrough();
    py::Ref entry = py::Ref::share(passes_on ? Py_None : Py_False);
    if (watch.function != nullptr) {
      PyObject* takes_keys = watch.live->functor->takes_keys ? Py_True : Py_False;
      entry = py::checked(PyTuple_Pack(2, watch.function, takes_keys));
    }
    PyTuple_SET_ITEM(entries.get(), at++, entry.release());
  }
  return entries;
}

}  // namespace torch_dlpack_ext::op
