#include "block_pool.h"

#include <cstdlib>
#include <iterator>
#include <new>

namespace torch_dlpack_ext {
namespace {

// One bit for each address at which a heap block can start. A lookup is two loads however many
// blocks there are, and takes no lock. Only the pages of a region's map that are written to use
// memory.
constexpr int kAddressBits = 48;
constexpr int kRegionBits = 30;
constexpr uintptr_t kGrain = 16;
constexpr size_t kWordsPerRegion = (size_t{1} << kRegionBits) / kGrain / 64;
static_assert(__STDCPP_DEFAULT_NEW_ALIGNMENT__ % kGrain == 0);

using Word = std::atomic<uint64_t>;
std::atomic<Word*> regions[size_t{1} << (kAddressBits - kRegionBits)];

std::atomic<Word*>& region_of(uintptr_t address) noexcept {
  return regions[(address >> kRegionBits) % std::size(regions)];
}

Word& word_of(Word* region, uintptr_t address) noexcept {
  return region[address / kGrain / 64 % kWordsPerRegion];
}

uint64_t bit_of(uintptr_t address) noexcept { return uint64_t{1} << (address / kGrain % 64); }

// Never freed. NULL where memory has run out.
Word* map_region(std::atomic<Word*>& slot) noexcept {
  Word* known = slot.load(std::memory_order_acquire);
  if (known != nullptr) return known;
  auto* made = static_cast<Word*>(std::calloc(kWordsPerRegion, sizeof(Word)));
  if (made == nullptr || slot.compare_exchange_strong(known, made)) return made;
  std::free(made);
  return known;
}

}  // namespace

void* BlockPool::allocate_listed(size_t bytes) {
  void* block = ::operator new(bytes);
  const auto address = reinterpret_cast<uintptr_t>(block);
  Word* region = map_region(region_of(address));
  if (region == nullptr) {
    ::operator delete(block);
    throw std::bad_alloc();
  }
  word_of(region, address).fetch_or(bit_of(address), std::memory_order_release);
  return block;
}

void BlockPool::deallocate_listed(void* block) noexcept {
  const auto address = reinterpret_cast<uintptr_t>(block);
  word_of(region_of(address).load(std::memory_order_acquire), address)
      .fetch_and(~bit_of(address), std::memory_order_release);
  ::operator delete(block);
}

bool BlockPool::is_listed(uintptr_t address) noexcept {
  Word* region = region_of(address).load(std::memory_order_acquire);
  return region != nullptr && address % kGrain == 0 &&
         (word_of(region, address).load(std::memory_order_acquire) & bit_of(address)) != 0;
}

}  // namespace torch_dlpack_ext
