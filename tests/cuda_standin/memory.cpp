// Device, pinned and managed memory, with copies and memsets.
#include <cstdlib>
#include <cstring>

#include "machine.h"

using namespace standin;

namespace {

size_t whole_pages(size_t bytes) { return (bytes + 4095) & ~size_t{4095}; }

// -1 for an address that is not device memory.
int device_of(const Locked& machine, const void* address) {
  const size_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(machine->addresses);
  return offset < kDevices * kDeviceBytes ? static_cast<int>(offset / kDeviceBytes) : -1;
}

char* contents_of(const Locked& machine, const void* address) {
  auto* bytes = static_cast<char*>(const_cast<void*>(address));
  return device_of(machine, address) < 0 ? bytes : machine->contents + (bytes - machine->addresses);
}

const SharedBlock* find_shared(const Locked& machine, const void* address) {
  const auto* bytes = static_cast<const char*>(address);
  auto block = machine->shared.upper_bound(bytes);
  if (block == machine->shared.begin()) return nullptr;
  --block;
  return bytes < block->first + block->second.bytes ? &block->second : nullptr;
}

bool is_pageable(const Locked& machine, const void* address) {
  return device_of(machine, address) < 0 && find_shared(machine, address) == nullptr;
}

cudaError_t allocate_shared(void** address, size_t bytes, cudaMemoryType type) {
  const Locked machine;
  if (machine->is_unsafe_now()) return fail(cudaErrorStreamCaptureUnsupported);
  *address = std::aligned_alloc(4096, whole_pages(bytes));
  if (*address == nullptr) return fail(cudaErrorMemoryAllocation);
  machine->shared[static_cast<char*>(*address)] = {bytes, type, current_device};
  return cudaSuccess;
}

}  // namespace

extern "C" {

// No address is used twice.
cudaError_t cudaMalloc(void** address, size_t bytes) {
  const Locked machine;
  if (machine->is_unsafe_now()) return fail(cudaErrorStreamCaptureUnsupported);
  size_t& used = machine->used[current_device];
  if (bytes > kDeviceBytes - used) return fail(cudaErrorMemoryAllocation);
  *address = machine->addresses + current_device * kDeviceBytes + used;
  used += whole_pages(bytes);
  return cudaSuccess;
}
cudaError_t cudaFree(void* address) {
  const Locked machine;
  if (machine->is_unsafe_now()) return fail(cudaErrorStreamCaptureUnsupported);
  if (const int device = device_of(machine, address); device >= 0) machine->finish(device);
  return cudaSuccess;
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = kDeviceBytes;
  return answer(free, kDeviceBytes - Locked()->used[current_device]);
}
cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return allocate_shared(address, bytes, cudaMemoryTypeHost);
}
cudaError_t cudaMallocManaged(void** address, size_t bytes, unsigned) {
  return allocate_shared(address, bytes, cudaMemoryTypeManaged);
}
cudaError_t cudaFreeHost(void*) { return cudaSuccess; }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const Locked machine;
  *attributes = {};
  attributes->device = device_of(machine, address);
  if (attributes->device >= 0) attributes->type = cudaMemoryTypeDevice;
  if (const SharedBlock* block = find_shared(machine, address)) {
    attributes->type = block->type;
    attributes->device = block->device;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t handle) {
  const Locked machine;
  CUstream_st& stream = machine->stream(handle);
  stream.push([to = contents_of(machine, to), from = contents_of(machine, from), bytes] {
    std::memmove(to, from, bytes);
  });
  if (is_pageable(machine, to) || is_pageable(machine, from)) stream.run_to(stream.end());
  return cudaSuccess;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return error != cudaSuccess ? error : cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t handle) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t handle) {
  const Locked machine;
  machine->stream(handle).push(
      [to = contents_of(machine, to), value, bytes] { std::memset(to, value, bytes); });
  return cudaSuccess;
}
}
