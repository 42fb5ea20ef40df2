#include "link.h"

#include <utility>

#include "errors.h"
#include "own/read_only.h"

namespace torch_dlpack_ext {
namespace {

void delete_link(void* hold) { delete static_cast<StorageHold*>(hold); }

const StorageHold* hold_behind(c10::StorageImpl& storage) {
  c10::StorageImpl* original = read_only_original(storage);
  return Links::hold_of(original != nullptr ? *original : storage);
}

}  // namespace

void Links::initialize() {
  const GilStandIn locked;
  deleter_ = Pins::guard_for(delete_link);
}

StoragePtr Links::create(const StorageHold& hold, Claim::Role role, void* data, size_t bytes) {
  auto* own = new StorageHold(hold, role);
  c10::DataPtr memory(data, own, deleter_, hold.storage()->device());
  auto storage = c10::make_intrusive<c10::StorageImpl>(
      c10::StorageImpl::use_byte_size_t(), static_cast<int64_t>(bytes), std::move(memory),
      /*allocator=*/nullptr, /*resizable=*/false);
  if (role == Claim::Role::kOwnerLink) {
    const GilStandIn locked;
    own->claim()->link.emplace(storage);
  }
  return storage;
}

void Links::check_memory(const StorageHold& hold) {
  for (const StorageHold* at = &hold; at != nullptr && !at->is_pinned();
       at = hold_behind(*at->storage())) {
    if (at->has_moved()) {
      refuse(
          "the exported memory is gone: its storage was resized or moved; export the tensor again");
    }
  }
}

void Links::check_memory(c10::StorageImpl& storage) {
  if (const StorageHold* hold = hold_behind(storage)) check_memory(*hold);
}

}  // namespace torch_dlpack_ext
