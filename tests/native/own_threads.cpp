// For ThreadSanitizer: threads export memory, move it away, and free each other's exports.
#include <dlx/core/builder.h>

#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "../../csrc/table/torch/own/block_pool.h"
#include "../../csrc/table/torch/own/pin_table.h"

namespace {

using torch_dlpack_ext::BlockPool;
using torch_dlpack_ext::PinEntry;

constexpr int kThreads = 4;
constexpr int kRounds = 40000;
// Enough for the trees of pins to grow.
std::atomic<DLManagedTensorVersioned*> mailboxes[16384];
std::atomic<int> live{0};
std::mutex stand_in_for_the_gil;

int* allocate() {
  live.fetch_add(1, std::memory_order_relaxed);
  return new int(1);
}

void free_memory(void* memory) {
  *static_cast<volatile int*>(memory) = 0;
  delete static_cast<int*>(memory);
  live.fetch_sub(1, std::memory_order_relaxed);
}

struct Unpin {
  void operator()(PinEntry* entry) const { entry->unpin(); }
};
using Pinned = std::unique_ptr<PinEntry, Unpin>;

DLManagedTensorVersioned* export_memory(int* memory, int rank) {
  const std::scoped_lock locked(stand_in_for_the_gil);
  dlx::Builder<Pinned, BlockPool> builder(Pinned(&PinEntry::pin({memory, free_memory})), rank);
  return builder.data(memory).shape(std::vector<int>(rank, 1)).build().release();
}

void release(DLManagedTensorVersioned* managed, bool with_gil) {
  if (managed == nullptr) return;
  if (*static_cast<int*>(managed->dl_tensor.data) != 1) std::abort();
  if (!with_gil) return managed->deleter(managed);
  auto* block = static_cast<dlx::Block<Pinned>*>(managed->manager_ctx);
  block->owner.reset();
  const std::scoped_lock locked(stand_in_for_the_gil);
  BlockPool::recycle(block);
}

void work(uint32_t random) {
  int* memory = allocate();
  for (int round = 0; round < kRounds; ++round) {
    random = random * 1664525 + 1013904223;
    const size_t reach = round < kRounds / 2 ? 8 : std::size(mailboxes);
    auto& mailbox = mailboxes[(random >> 8) % reach];
    release(mailbox.exchange(export_memory(memory, round % 16)), round % 2 == 0);
    if (random >> 31 != 0) {
      PinEntry::free_when_unpinned({std::exchange(memory, allocate()), free_memory});
    }
  }
  PinEntry::free_when_unpinned({memory, free_memory});
  for (auto& mailbox : mailboxes) release(mailbox.exchange(nullptr), false);
}

}  // namespace

TEST_CASE("memory is freed once, and only after its last export") {
  std::thread threads[kThreads];
  for (int at = 0; at < kThreads; ++at) threads[at] = std::thread(work, at);
  for (std::thread& thread : threads) thread.join();
  CHECK(live == 0);
}

TEST_CASE("a free comes after the last read, also where other memory has taken the entry") {
  // The turns are relaxed, so only the pins can order the read and the free.
  std::atomic<int> turn{0};
  const auto in_turn = [&turn](int own, auto step) {
    return std::thread([&turn, own, step] {
      while (turn.load(std::memory_order_relaxed) != own) std::this_thread::yield();
      step();
      turn.store(own + 1, std::memory_order_relaxed);
    });
  };
  int* memory = allocate();
  DLManagedTensorVersioned* exported = export_memory(memory, 1);
  const auto take_every_entry = [] {
    for (auto& other : mailboxes) PinEntry::pin({&other, free_memory}).unpin();
  };
  const auto let_go = [memory] { PinEntry::free_when_unpinned({memory, free_memory}); };
  std::thread threads[] = {in_turn(0, [exported] { release(exported, false); }),
                           in_turn(1, take_every_entry), in_turn(2, let_go)};
  for (std::thread& thread : threads) thread.join();
  CHECK(live == 0);
}
