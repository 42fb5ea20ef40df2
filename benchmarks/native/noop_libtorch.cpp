// Times empty kernels from C++. Each function returns nanoseconds per call.
#include <dlx/libtorch.h>

#include <chrono>
#include <cstdint>

namespace {

template <class Body>
double timed(const Body& body) {
  constexpr int kCalls = 20000;
  const auto start = std::chrono::steady_clock::now();
  for (int call = 0; call < kCalls; ++call) body();
  const std::chrono::duration<double, std::nano> spent = std::chrono::steady_clock::now() - start;
  return spent.count() / kCalls;
}

at::Tensor sample() { return at::ones({2, 3, 4}); }

void nothing(const at::Tensor& /*out*/, const at::Tensor& /*x*/, const at::Tensor& /*y*/) {}

}  // namespace

TORCH_LIBRARY(noop_torch, library) {
  library.def("plain(Tensor(a!) out, Tensor x, Tensor y) -> ()");
  library.impl("plain", c10::kCPU, nothing);
}

extern "C" void load(const char* path) { dlx::libtorch::load_operators("noop_cpp", path); }

extern "C" double boxed(const char* name) {
  const c10::OperatorHandle handle = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  const at::Tensor out = sample(), x = sample(), y = sample();
  torch::jit::Stack stack;
  return timed([&] {
    torch::jit::push(stack, out, x, y);
    handle.callBoxed(stack);
  });
}

// With tensors that are already tvm-ffi's.
extern "C" double bare(const char* path) {
  const auto function = tvm::ffi::Module::LoadFromFile(path)->GetFunction("plain").value();
  const auto tensor = tvm::ffi::Tensor::FromDLPack(at::toDLPack(sample()));
  return timed([&] { function(tensor, tensor, tensor); });
}
