#include "block_pool.h"

#include <new>

#include "../address_set.h"

namespace torch_dlpack_ext {
namespace {

static_assert(__STDCPP_DEFAULT_NEW_ALIGNMENT__ % AddressSet::kGrain == 0);
AddressSet heap_blocks;

}  // namespace

void* BlockPool::allocate_listed(size_t bytes) {
  void* block = ::operator new(bytes);
  try {
    heap_blocks.insert(reinterpret_cast<uintptr_t>(block));
  } catch (...) {
    ::operator delete(block);
    throw;
  }
  return block;
}

void BlockPool::deallocate_listed(void* block) noexcept {
  heap_blocks.erase(reinterpret_cast<uintptr_t>(block));
  ::operator delete(block);
}

bool BlockPool::is_listed(uintptr_t address) noexcept {
  return address % AddressSet::kGrain == 0 && heap_blocks.contains(address);
}

}  // namespace torch_dlpack_ext
