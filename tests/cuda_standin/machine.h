// The state of a stand-in for CUDA, which runs a real CUDA build of torch without a GPU.
//
// It has two devices. Copies and memsets wait on their stream until something synchronises with it,
// so a missing wait always reads stale values. Device addresses fault on the host, and no kernel
// runs: the runtime's launch fails, and the driver's, which Triton uses, is only recorded.
#pragma once

#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

using Work = std::function<void()>;

// The work of one capture, in the order in which it was issued.
struct CUgraph_st {
  std::vector<Work> nodes;
  unsigned long long id = 0;
  bool invalidated = false;
};

struct CUstream_st {
  int device = 0;
  std::deque<Work> pending;
  size_t done = 0;
  CUgraph_st* capture = nullptr;

  size_t end() const { return done + pending.size(); }
  void push(Work work) {
    if (capture != nullptr) return capture->nodes.push_back(std::move(work));
    pending.push_back(std::move(work));
  }
  void run_to(size_t position) {
    while (done < position) {
      const Work work = std::move(pending.front());
      pending.pop_front();
      ++done;
      work();
    }
  }
};

struct CUevent_st {
  CUstream_st* stream = nullptr;
  size_t position = 0;
  CUgraph_st* capture = nullptr;
};

namespace standin {

inline constexpr int kDevices = 2;
inline constexpr size_t kDeviceBytes = size_t{8} << 30;

inline thread_local int current_device = 0;
inline thread_local cudaError_t last_error = cudaSuccess;
inline thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

// Memory that both the host and the devices reach: pinned or managed.
struct SharedBlock {
  size_t bytes;
  cudaMemoryType type;
  int device;
};

struct Machine {
  Machine() {
    for (int device = 0; device < kDevices; ++device) add_stream(device);
  }

  CUstream_st* add_stream(int device) {
    streams.push_back(std::make_unique<CUstream_st>());
    streams.back()->device = device;
    return streams.back().get();
  }

  // The handles 0, 1 and 2 name the current device's default stream.
  CUstream_st& stream(cudaStream_t handle) {
    return reinterpret_cast<uintptr_t>(handle) <= 2 ? *streams[current_device] : *handle;
  }

  // For a call that CUDA forbids during a capture: whether one is under way, which it then spoils.
  bool spoils_capture() {
    bool found = false;
    for (const auto& each : streams) {
      if (each->capture != nullptr) found = each->capture->invalidated = true;
    }
    return found;
  }

  // The same for a call that a thread may make once it has relaxed its capture mode.
  bool is_unsafe_now() { return capture_mode != cudaStreamCaptureModeRelaxed && spoils_capture(); }

  void finish(int device) {
    for (const auto& each : streams) {
      if (each->device == device) each->run_to(each->end());
    }
  }

  static char* reserve(int protection) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    return static_cast<char*>(mmap(nullptr, kDevices * kDeviceBytes, protection, flags, -1, 0));
  }

  std::mutex lock;
  char* addresses = reserve(PROT_NONE);
  char* contents = reserve(PROT_READ | PROT_WRITE);
  size_t used[kDevices] = {};
  std::vector<std::unique_ptr<CUstream_st>> streams;  // the default ones first
  std::map<const char*, SharedBlock> shared;
  unsigned long long captures = 0;
};

// The machine, for one thread at a time. It outlives torch's static destructors.
class Locked {
 public:
  Machine* operator->() const { return &one(); }

 private:
  static Machine& one() {
    static auto* const machine = new Machine;
    return *machine;
  }

  std::scoped_lock<std::mutex> held_{one().lock};
};

template <class T, class Value>
cudaError_t answer(T* out, Value value) {
  *out = value;
  return cudaSuccess;
}

inline cudaError_t fail(cudaError_t error) { return last_error = error; }

}  // namespace standin
