#include "claim.h"

#include <memory>

#include <dlx/python/lifetime.h>

#include "describe.h"
#include "own/flat_release.h"

namespace torch_dlpack_ext {
namespace {

// A sweep visits every claim, so this keeps its cost for each new claim constant.
bool is_pile(size_t growth, size_t count) { return growth >= 8 + count / 16; }

}  // namespace

void Claim::initialize() {
  const GilStandIn locked;
  for (size_t cell = 0; cell < Pins::kCells; ++cell) {
    if (cells_[cell] == nullptr) cells_[cell] = new Claim(cell);
  }
}

Claim* Claim::copy(Role new_role, bool with_pin) const {
  const GilStandIn locked;
  Claim* claim = nullptr;
  if (with_pin && pin != 0) {
    // A guard that is reading the cells just now could miss a pin that passes between two of them.
    std::unique_ptr<Claim> listed(new Claim(kListed));
    listed->pin = pin;
    listed->role = new_role;
    listed->join_list();
    claim = listed.release();
    claim->source = Py_XNewRef(source);
  } else {
    claim = begin(source, new_role, 0);
  }
  claim->version = version;
  return claim;
}

// Claims with one pin stand next to each other, so the last of them knows that it is the last.
void Claim::join_list() {
  Claim** place = &bucket();
  if (pin != 0 && !Pins::add(pin)) {
    for (previous_ = *place; previous_->pin != pin;) previous_ = previous_->next_;
    place = &previous_->next_;
  }
  next_ = std::exchange(*place, this);
  if (next_ != nullptr) next_->previous_ = this;
  if (is_pile(++growth_, ++count_)) has_chores_.store(true, std::memory_order_relaxed);
}

void Claim::move_to_list() {
  std::unique_ptr<Claim> replacement(new Claim(cell_));
  join_list();
  cells_[std::exchange(cell_, kListed)] = replacement.release();
}

void Claim::discard() noexcept {
  (previous_ != nullptr ? previous_->next_ : bucket()) = next_;
  if (next_ != nullptr) next_->previous_ = previous_;
  if (pin != 0 && (previous_ == nullptr || previous_->pin != pin) &&
      (next_ == nullptr || next_->pin != pin)) {
    Pins::remove(pin);
  }
  --count_;
  if (growth_ != 0) --growth_;
  delete this;
}

void Claim::ask_for_sweep() noexcept {
  constexpr size_t kMostClaims = 256;
  const GilStandIn locked;
  if (count_ > kMostClaims) return;
  is_sweep_wanted_ = true;
  has_chores_.store(true, std::memory_order_relaxed);
}

bool Claim::take_chores() noexcept {
  const GilStandIn locked;
  has_chores_.store(false);
  if (!std::exchange(is_sweep_wanted_, false) && !is_pile(growth_, count_)) return false;
  growth_ = 0;
  return true;
}

dlx::python::Ref Claim::let_go(PyObject* successor) noexcept {
  if (successor == nullptr && unwrap(source).defined()) {
    version = unwrap(source).unsafeGetTensorImpl()->version_counter();
  }
  return dlx::python::Ref::steal(std::exchange(source, Py_XNewRef(successor)));
}

void Claim::finish(void* claim) noexcept {
  auto& ending = *static_cast<Claim*>(claim);
  const Pin pin = ending.pin;
  dlx::python::Ref source;
  {
    const GilStandIn locked;
    source = dlx::python::Ref::steal(ending.source);
    ending.version = {};
    ending.link.reset();
    ending.end();
  }
  Pins::settle(pin);
}

// The counts may be read without the GIL: once they are down to ours, nobody else can raise them.
bool Claim::is_all_that_holds_memory() const noexcept {
  if (source == nullptr || Py_REFCNT(source) != 1 || unwrap(source).use_count() != 1) return false;
  c10::StorageImpl* storage = storage_of(*unwrap(source).unsafeGetTensorImpl());
  return storage == nullptr || compat::count_users(*storage) == 1;
}

// False where the source is dead, so that the memory is worth the wait for the GIL.
bool Claim::defer() noexcept {
  {
    const OwnershipLock locked;
    if (is_all_that_holds_memory()) return false;
    next_deferred_ = std::exchange(deferred_, this);
    has_chores_.store(true);
    if (std::exchange(is_release_scheduled_, true)) return true;
  }
  // Only the main thread runs pending calls. If it is blocked, the next export or collection helps.
  const auto when_free = [](void* /*unused*/) {
    {
      const OwnershipLock locked;
      is_release_scheduled_ = false;
    }
    release_deferred();
    return 0;
  };
  if (Py_AddPendingCall(when_free, nullptr) != 0) {
    const OwnershipLock locked;
    is_release_scheduled_ = false;
  }
  return true;
}

void Claim::release(void* claim) noexcept {
  const dlx::python::ShutdownGuard alive;
  if (!alive) return;
  if (dlx::python::holds_gil()) return finish(claim);
  auto& ending = *static_cast<Claim*>(claim);
  if (ending.role == Role::kExport && ending.defer()) return;
  const dlx::python::GilLock locked;
  finish(claim);
}

void Claim::release_deferred() noexcept {
  Claim* claim = nullptr;
  {
    const OwnershipLock locked;
    claim = std::exchange(deferred_, nullptr);
  }
  while (claim != nullptr) release_flat(finish, std::exchange(claim, claim->next_deferred_));
}

}  // namespace torch_dlpack_ext
