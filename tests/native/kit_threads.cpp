// For ThreadSanitizer: threads build tensors in each kind of block, and free each other's.
#include <dlx/builder.h>

#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "../../csrc/torch/own/block_pool.h"

namespace {

using torch_dlpack_ext::BlockPool;

constexpr int kThreads = 4;
constexpr int kRounds = 20000;
// More than the arena holds.
std::atomic<DLManagedTensorVersioned*> mailboxes[2 * BlockPool::kSlots];
std::atomic<int> freed{0};
std::mutex stand_in_for_the_gil;

struct SerialPool : BlockPool {
  static void* allocate(size_t bytes, size_t /*alignment*/) {
    const std::scoped_lock locked(stand_in_for_the_gil);
    return allocate_serially(bytes);
  }
};

struct CountDestruction {
  void operator()(std::atomic<int>* count) const { count->fetch_add(1, std::memory_order_relaxed); }
};

template <class Memory>
DLManagedTensorVersioned* make(int rank) {
  using Owner = std::unique_ptr<std::atomic<int>, CountDestruction>;
  static float value = 0;
  dlx::Builder<Owner, Memory> builder(Owner(&freed), rank);
  return builder.data(&value).shape(std::vector<int>(rank, 1)).build().release();
}

void work(uint32_t random) {
  for (int round = 0; round < kRounds; ++round) {
    random = random * 1664525 + 1013904223;
    const int rank = round % 16;
    DLManagedTensorVersioned* made = round % 3 == 0   ? make<dlx::HeapMemory>(rank)
                                     : round % 3 == 1 ? make<BlockPool>(rank)
                                                      : make<SerialPool>(rank);
    if (BlockPool::is_live(reinterpret_cast<uintptr_t>(made)) != (round % 3 != 0)) std::abort();
    const size_t reach = round < kRounds / 2 ? 8 : std::size(mailboxes);
    const auto other = dlx::Tensor::adopt(mailboxes[(random >> 8) % reach].exchange(made));
    if (other && other.view().element_count() != 1) std::abort();
  }
}

}  // namespace

TEST_CASE("each block is freed once") {
  std::thread threads[kThreads];
  for (int at = 0; at < kThreads; ++at) threads[at] = std::thread(work, at);
  for (std::thread& thread : threads) thread.join();
  for (auto& mailbox : mailboxes) dlx::Tensor::adopt(mailbox.load());
  CHECK(freed == kThreads * kRounds);
}
