#include "block_pool.h"

#include <mutex>
#include <new>
#include <thread>

#ifndef _WIN32
#include <pthread.h>
#endif

namespace torch_dlpack_ext {
namespace {

// Precedes each heap block, so that listing it takes no second allocation.
struct alignas(16) Link {
  Link* next;
  Link* previous;
};

// A spin lock has no destructor, so it still works for a deleter that runs after exit().
struct ListLock {
  void lock() noexcept {
    while (held.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() noexcept { held.store(false, std::memory_order_release); }

  std::atomic<bool> held{false};
};

constexpr int kBucketBits = 16;
std::atomic<Link*> buckets[1 << kBucketBits];
ListLock list_lock;

#ifndef _WIN32
// A child must not inherit the lock from a thread that it does not have.
[[maybe_unused]] const int fork_handlers = pthread_atfork(
    [] { list_lock.lock(); }, [] { list_lock.unlock(); }, [] { list_lock.unlock(); });
#endif

std::atomic<Link*>& bucket_of(uintptr_t block) noexcept {
  return buckets[(block * uint64_t{0x9E3779B97F4A7C15}) >> (64 - kBucketBits)];
}

}  // namespace

void* BlockPool::allocate_listed(size_t bytes) {
  auto* link = static_cast<Link*>(::operator new(sizeof(Link) + bytes));
  std::atomic<Link*>& head = bucket_of(reinterpret_cast<uintptr_t>(link + 1));
  const std::scoped_lock locked(list_lock);
  new (link) Link{head.load(std::memory_order_relaxed), nullptr};
  if (link->next != nullptr) link->next->previous = link;
  head.store(link, std::memory_order_relaxed);
  return link + 1;
}

void BlockPool::deallocate_listed(void* block) noexcept {
  Link* link = static_cast<Link*>(block) - 1;
  {
    const std::scoped_lock locked(list_lock);
    if (link->next != nullptr) link->next->previous = link->previous;
    if (link->previous != nullptr) {
      link->previous->next = link->next;
    } else {
      bucket_of(reinterpret_cast<uintptr_t>(block)).store(link->next, std::memory_order_relaxed);
    }
  }
  ::operator delete(link);
}

bool BlockPool::is_listed(uintptr_t address) noexcept {
  const std::atomic<Link*>& head = bucket_of(address);
  if (head.load(std::memory_order_relaxed) == nullptr) return false;
  const std::scoped_lock locked(list_lock);
  for (const Link* link = head.load(std::memory_order_relaxed); link; link = link->next) {
    if (reinterpret_cast<uintptr_t>(link + 1) == address) return true;
  }
  return false;
}

}  // namespace torch_dlpack_ext
