// What Triton needs of the driver. A launch runs nothing, and is recorded as a line of text.
#include <cuda.h>
#include <elf.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <string>

#include "machine.h"

using namespace standin;

struct CUmod_st {
  std::string cubin;
};

struct CUfunc_st {
  std::string name;             // with a hash of the binary
  std::map<int, size_t> sizes;  // of the parameters
};

namespace {

std::string* record = nullptr;

template <class T>
T read_at(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(value));
  return value;
}

std::string section_of(const std::string& elf, const std::string& name) {
  const auto header = read_at<Elf64_Ehdr>(elf.data());
  const auto section = [&](size_t at) {
    return read_at<Elf64_Shdr>(elf.data() + header.e_shoff + at * header.e_shentsize);
  };
  for (size_t at = 0; at < header.e_shnum; ++at) {
    if (name == elf.data() + section(header.e_shstrndx).sh_offset + section(at).sh_name) {
      return elf.substr(section(at).sh_offset, section(at).sh_size);
    }
  }
  return {};
}

template <class T, class Value>
CUresult give(T* out, Value value) {
  *out = static_cast<T>(value);
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

// Returns the lines since the last call, and records from then on if `is_on`.
const char* standin_take_launches(bool is_on) {
  static std::string taken, next;
  taken = std::exchange(next, {});
  record = is_on ? &next : nullptr;
  return taken.c_str();
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const auto* bytes = static_cast<const char*>(image);
  const auto header = read_at<Elf64_Ehdr>(bytes);
  const size_t size = header.e_shoff + size_t{header.e_shnum} * header.e_shentsize;
  return give(module, new CUmod_st{{bytes, size}});
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const size_t hash = std::hash<std::string>()(module->cubin);
  *function = new CUfunc_st{std::string(name) + "#" + std::to_string(hash), {}};
  // Each attribute has a byte for its format, a byte for its kind, and a size or a value.
  constexpr char kSized = 4, kParameter = 0x17;
  const std::string info = section_of(module->cubin, std::string(".nv.info.") + name);
  for (size_t at = 0; at < info.size(); at += 4) {
    if (info[at] != kSized) continue;
    if (info[at + 1] == kParameter) {
      (*function)->sizes[read_at<uint16_t>(&info[at + 8])] =
          read_at<uint32_t>(&info[at + 12]) >> 18;
    }
    at += read_at<uint16_t>(&info[at + 2]);
  }
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** values,
                          void**) {
  if (record == nullptr) return CUDA_SUCCESS;
  const Locked machine;
  *record += function->name;
  for (const uint64_t number : std::initializer_list<uint64_t>{
           static_cast<uint64_t>(current_device), reinterpret_cast<uint64_t>(config->hStream),
           config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
           config->sharedMemBytes}) {
    *record += " " + std::to_string(number);
  }
  for (unsigned at = 0; at < config->numAttrs; ++at) {
    *record += " attribute" + std::to_string(config->attrs[at].id) + "=" +
               std::to_string(config->attrs[at].value.cooperative);
  }
  for (const auto& [position, size] : function->sizes) {
    *record += ' ';
    for (size_t at = 0; at < size; ++at) {
      char digits[3];
      std::snprintf(digits, sizeof(digits), "%02x", static_cast<uint8_t*>(values[position])[at]);
      *record += digits;
    }
  }
  *record += '\n';
  return CUDA_SUCCESS;
}

// A device reaches its own memory and shared memory. The answer is the address itself.
CUresult cuPointerGetAttribute(void* answer, CUpointer_attribute, CUdeviceptr address) {
  std::memcpy(answer, &address, sizeof(address));
  cudaPointerAttributes found;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  cudaPointerGetAttributes(&found, reinterpret_cast<void*>(address));
  const bool is_elsewhere = found.type == cudaMemoryTypeDevice && found.device != current_device;
  return found.type == cudaMemoryTypeUnregistered || is_elsewhere ? CUDA_ERROR_INVALID_VALUE
                                                                  : CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t*,
                                const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill fill) {
  return give(map,
              CUtensorMap{{reinterpret_cast<uint64_t>(address), type, rank, *sizes, *box, fill}});
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return give(value, 227 << 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return give(value, 9);
    default:
      return give(value, which == CU_DEVICE_ATTRIBUTE_WARP_SIZE ? 32 : 0);
  }
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  return give(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  return give(context, reinterpret_cast<CUcontext>(&record));
}
CUresult cuCtxGetDevice(CUdevice* device) { return give(device, current_device); }
CUresult cuDeviceGet(CUdevice* device, int index) { return give(device, index); }
CUresult cuDeviceGetCount(int* count) { return give(count, kDevices); }
CUresult cuDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
CUresult cuGetErrorString(CUresult, const char** text) {
  return give(text, "the stand-in refuses");
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

// Triton's modules link to these, and our tests do not reach them.
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxGetLimit(size_t*, CUlimit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDevicePrimaryCtxRetain(CUcontext*, CUdevice) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus*) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuPointerGetAttributes(unsigned, CUpointer_attribute*, void**, CUdeviceptr) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
}
