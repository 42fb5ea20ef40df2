// The storage of an import that needs more than a deleter on its memory.
#pragma once

#include "../internals.h"

#include <utility>

namespace torch_dlpack_ext {

// It cannot grow. It keeps the producer's struct until it dies, whatever memory it has by then.
class ImportedStorage : public c10::StorageImpl {
 public:
  ImportedStorage(int64_t bytes, c10::DataPtr memory)
      : StorageImpl(use_byte_size_t(), bytes, std::move(memory), /*allocator=*/nullptr,
                    /*resizable=*/false) {}

  // Torch calls this, and not yet the destructor, while weak references remain.
  void release_resources() override {
    StorageImpl::release_resources();
    producer.clear();
  }

  c10::DataPtr producer;
};

}  // namespace torch_dlpack_ext
