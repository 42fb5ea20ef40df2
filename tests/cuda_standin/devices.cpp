// Devices and errors, and the little of the driver and of NVML that torch asks for.
#include <cuda.h>

#include <cstring>

#include "machine.h"

using namespace standin;

constexpr int kNvmlNotSupported = 3;

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, kDevices); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return fail(cudaErrorInvalidDevice);
  return answer(&current_device, device);
}
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
// Starts every <<<...>>>. NOLINTNEXTLINE(bugprone-reserved-identifier)
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t) {
  return fail(cudaErrorNotSupported);
}
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 1); }
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return answer(value, 0); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::strcpy(properties->name, "Stand-in");
  properties->major = 9;
  properties->totalGlobalMem = kDeviceBytes;
  properties->multiProcessorCount = 1;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  return cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() {
  const Locked machine;
  if (machine->spoils_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  machine->finish(current_device);
  return cudaSuccess;
}

// Torch opens libcuda.so.1 and libnvidia-ml.so.1 by name, so this library has both names.
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  const bool known = std::strcmp(name, "cuDevicePrimaryCtxGetState") == 0;
  // Torch looks up many functions at once, and insists on finding them all.
  const auto unsupported = +[] { return CUDA_ERROR_NOT_SUPPORTED; };
  *function = known ? reinterpret_cast<void*>(cuDevicePrimaryCtxGetState)
                    : reinterpret_cast<void*>(unsupported);
  return answer(result, cudaDriverEntryPointSuccess);
}

// With NVML, torch counts devices without starting CUDA, so that a forked test can still use it.
int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(int* count) { return answer(count, kDevices); }
// Torch lists the device's processes when memory runs out.
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) { return answer(device, nullptr); }
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) { return answer(count, 0); }
// It insists on finding these too.
int nvmlDeviceGetGpuFabricInfoV() { return kNvmlNotSupported; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNvmlNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNvmlNotSupported; }
int nvmlSystemGetCudaDriverVersion_v2() { return kNvmlNotSupported; }
}
