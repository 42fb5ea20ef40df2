// A typed CUDA kernel for several dtypes. It has been compiled and loaded, but never launched.
#include <dlx/nanobind.h>

#include <cuda_runtime.h>

#include <stdexcept>

namespace {

using namespace dlx;

template <class T>
__global__ void scale_elements(InOut<T, '*'> x, float factor) {
  const int64_t at = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (at < x.size(0)) x(at) = x(at) * factor;
}

void check(cudaError_t code) {
  if (code != cudaSuccess) throw std::runtime_error(cudaGetErrorString(code));
}

template <class T>
void scale(InOut<T, '*'> x, float factor, OnGpu gpu) {
  if (x.size(0) == 0) return;
  int previous = 0;
  check(cudaGetDevice(&previous));
  check(cudaSetDevice(gpu.device.device_id));
  const auto stream = static_cast<cudaStream_t>(gpu.stream);
  scale_elements<<<(x.size(0) + 255) / 256, 256, 0, stream>>>(x, factor);
  check(cudaSetDevice(previous));
  check(cudaGetLastError());
}

}  // namespace

NB_MODULE(scale, m) {
  def(m, "scale_", DLX_FOR_DTYPES(scale, float, Half, BFloat16), "x"_a, "factor"_a);
}
