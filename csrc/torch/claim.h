// An export's hold on its Python tensor, and its pin on the memory.
// See "Ownership" in docs/architecture.md.
#pragma once

#include "compat.h"

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include <dlx/python/object.h>

#include "own/pins.h"
#include "ownership_lock.h"

namespace torch_dlpack_ext {

// Most claims last for one call, and take turns in a few cells. One that is still alive when its
// cell comes round again moves to a list. The GIL, or its stand-in, guards both. Changing the
// source of a live claim needs the OwnershipLock as well.
class Claim {
 public:
  enum class Role : uint8_t {
    kExport,         // of torch's own memory; its deleter must not wait for the GIL
    kForeignExport,  // of other memory, whose owner may hang on the source
    kResult,         // of a round trip, which holds the source only against autograd
    kOwnerLink,      // of a round trip whose source carries the memory's owner
  };

  // NULL for an allocation, and once a sweep has let go of it.
  PyObject* source = nullptr;
  Pin pin = 0;
  Role role = Role::kExport;
  // The version counter of a source that has been let go.
  c10::VariableVersion version;
  // The storage that owns a kOwnerLink. Weak, because another thread may be freeing that storage
  // while it waits for the GIL.
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> link;

  // Needs the GIL.
  static void initialize();

  // Pins the present memory of `storage`. Needs the GIL.
  DLX_INLINE static Claim* create(PyObject* source, Role role, c10::StorageImpl& storage) {
    const GilStandIn locked;
    return begin(source, role, Pins::prepare(storage));
  }

  // Makes a claim with no source in `place`, unless another thread has filled that first.
  DLX_INLINE static void create_once(Claim*& place, c10::StorageImpl& storage) {
    const GilStandIn locked;
    if (place != nullptr) return;
    if (const Pin pin = Pins::prepare(storage)) place = begin(nullptr, Role::kExport, pin);
  }

  // A second claim with the same source and version counter. Needs the GIL.
  Claim* copy(Role new_role, bool with_pin) const;

  // Empty where there is none. Needs the GIL.
  dlx::python::Ref share_source() const {
    const GilStandIn locked;
    return dlx::python::Ref::steal(Py_XNewRef(source));
  }

  // Whether the claim only pins, as an allocation's does, with no source or version counter.
  bool is_only_pin() const {
    const GilStandIn locked;
    return source == nullptr && !version.enabled() && role == Role::kExport;
  }

  // Ends a claim with no `version` or `link`. The caller takes over the reference to the source,
  // and settles the pin. Needs the GIL, or its stand-in, and runs no other code.
  DLX_INLINE void end() noexcept {
    if (DLX_UNLIKELY(cell_ == kListed)) return discard();
    is_live_ = false;
    Pins::set_cell(cell_, 0);
  }

  // Ends any claim. Needs the GIL.
  static void finish(void* claim) noexcept;

  // The same on any thread. Once the process is ending, it is left to the exit.
  static void release(void* claim) noexcept;

  // Ends the claims that threads without the GIL have left. Needs the GIL.
  static void release_deferred() noexcept;

  // Hands over the source, or replaces it by `successor`. Needs the GIL and the OwnershipLock.
  dlx::python::Ref let_go(PyObject* successor = nullptr) noexcept;

  // Needs the GIL, or its stand-in. `visit` must not make or end a claim.
  template <class Visit>
  static void for_each(const Visit& visit) {
    for (Claim* claim : cells_) {
      if (claim->is_live_) visit(*claim);
    }
    for (Claim* claim : buckets_) {
      for (; claim != nullptr; claim = claim->next_) visit(*claim);
    }
  }

  // At least as many as are alive. Needs the GIL, or its stand-in.
  static size_t count() noexcept { return count_ + Pins::kCells; }

  // Makes a sweep due at the next export, unless there are too many claims to visit that often.
  // Needs the GIL.
  static void ask_for_sweep() noexcept;

  // Whether claims have been deferred, or a sweep has become due, since take_chores().
  DLX_INLINE static bool has_chores() noexcept {
    return has_chores_.load(std::memory_order_relaxed);
  }
  // Returns whether a sweep is due. Needs the GIL.
  static bool take_chores() noexcept;

 private:
  static constexpr size_t kBucketBits = 10;
  static constexpr uint8_t kListed = Pins::kCells;

  explicit Claim(size_t cell) noexcept : cell_(static_cast<uint8_t>(cell)) {}

  DLX_INLINE static Claim* begin(PyObject* source, Role role, Pin pin) {
    const size_t cell = turn_++ % Pins::kCells;
    if (DLX_UNLIKELY(cells_[cell]->is_live_)) cells_[cell]->move_to_list();
    Claim* claim = cells_[cell];
    Py_XINCREF(source);
    claim->source = source;
    claim->pin = pin;
    claim->role = role;
    claim->is_live_ = true;
    Pins::set_cell(cell, pin);
    return claim;
  }

  Claim*& bucket() const noexcept {
    constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    return buckets_[(pin * kGoldenRatio) >> (64 - kBucketBits)];
  }

  void join_list();
  DLX_NOINLINE void move_to_list();
  DLX_NOINLINE void discard() noexcept;
  bool is_all_that_holds_memory() const noexcept;
  bool defer() noexcept;

  uint8_t cell_;
  bool is_live_ = false;
  Claim* previous_ = nullptr;
  Claim* next_ = nullptr;
  Claim* next_deferred_ = nullptr;

  static inline Claim* buckets_[size_t{1} << kBucketBits];
  static inline Claim* cells_[Pins::kCells];
  static inline size_t turn_ = 0;
  // How many are listed, and how many more that is than when take_chores() last reported a pile.
  static inline size_t count_ = 0;
  static inline size_t growth_ = 0;
  static inline bool is_sweep_wanted_ = false;
  static inline std::atomic<bool> has_chores_{false};
  // Both under the OwnershipLock.
  static inline Claim* deferred_ = nullptr;
  static inline bool is_release_scheduled_ = false;
};

}  // namespace torch_dlpack_ext
