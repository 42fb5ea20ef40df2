// A backend with two devices, streams, and host memory. TOY_DEVICE names its device type.
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ops/as_strided_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#ifndef TOY_DEVICE
#define TOY_DEVICE PrivateUse1
#endif

namespace {

constexpr c10::DeviceType kType = c10::DeviceType::TOY_DEVICE;
constexpr c10::DispatchKey kKey = c10::DispatchKey::TOY_DEVICE;
thread_local c10::DeviceIndex current = 0;
std::array<c10::StreamId, 2> streams{};
std::array<std::atomic<int>, 2> live{};

int handle_of(c10::StreamId id) { return id == 0 ? 0 : 0x1000 + static_cast<int>(id); }

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::Device getDevice() const override { return {kType, current}; }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current, device.index())};
  }
  void setDevice(c10::Device device) const override { current = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current = device.index(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::UNSAFE, device, streams[device.index()]);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    const c10::StreamId before = std::exchange(streams[stream.device_index()], stream.id());
    return c10::Stream(c10::Stream::UNSAFE, stream.device(), before);
  }
  // An override on the versions that have it. A negative id is a stream without a handle.
  virtual void* getStreamNativeHandle(c10::Stream stream) const {  // NOLINT(*-override)
    TORCH_CHECK(stream.id() >= 0, "no handle");
    return reinterpret_cast<void*>(handle_of(stream.id()));
  }
};

template <int kDevice>
void free_on(void* memory) {
  --live[kDevice];
  std::free(memory);
}

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK_WITH(OutOfMemoryError, bytes < (1U << 30), "the toy device is full");
    void* memory = bytes == 0 ? nullptr : std::malloc(bytes);
    if (memory != nullptr) ++live[current];
    return {memory, memory, current == 0 ? free_on<0> : free_on<1>, {kType, current}};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

at::Tensor empty(c10::IntArrayRef shape, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<c10::MemoryFormat> format) {
  static Allocator allocator;
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_generic(shape, &allocator, c10::DispatchKeySet(kKey),
                                   dtype.value_or(c10::kFloat), format);
}

// A copy of contiguous memory. One within the device is done only when something is read back.
std::vector<std::tuple<void*, const void*, size_t>> pending;

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool /*non_blocking*/) {
  pending.emplace_back(target.data_ptr(), source.const_data_ptr(), source.nbytes());
  if (target.is_cpu()) {
    for (const auto& [to, from, bytes] : std::exchange(pending, {})) std::memcpy(to, from, bytes);
  }
  return target;
}

}  // namespace

extern "C" {

void register_backend() {
  static const Guard guard;
  static const c10::impl::DeviceGuardImplRegistrar registrar(kType, &guard);
  static torch::Library kernels(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  kernels.impl("empty.memory_format", TORCH_FN(empty));
  kernels.impl("_copy_from", TORCH_FN(copy_from));
  kernels.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
}

void set_stream(int device, int id) { streams[device] = id; }
int stream_handle(int device) { return handle_of(streams[device]); }
int live_allocations(int device) { return live[device]; }
// For a CPU tensor of bytes. It is here to spare the tests a second program with torch's headers.
void add_one_in_parallel(c10::TensorImpl* tensor) {
  at::parallel_for(0, tensor->numel(), 1, [tensor](int64_t at, int64_t end) {
    for (; at < end; ++at) ++static_cast<uint8_t*>(tensor->mutable_data())[at];
  });
}
int pending_copies() { return static_cast<int>(pending.size()); }
int current_device() { return current; }
}
