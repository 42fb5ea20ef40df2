// Prints the layout of the structs that the kit may declare itself. -DOFFICIAL leaves the kit out.
#ifdef OFFICIAL
#include <dlpack/dlpack.h>
#else
#include <dlx/core/abi.h>
#endif

#include <cstddef>
#include <cstdio>
#include <initializer_list>
#include <typeinfo>

#define SHOW(Struct, member)                                                            \
  std::printf(#Struct "." #member " %zu of %zu, %zu bytes\n", offsetof(Struct, member), \
              sizeof(Struct), sizeof(Struct::member))
#define SHOW_SLOT(member)          \
  SHOW(DLPackExchangeAPI, member); \
  std::puts(typeid(decltype(DLPackExchangeAPI::member)).name())

int main() {
  SHOW(DLDevice, device_type);
  SHOW(DLDevice, device_id);
  SHOW(DLDataType, code);
  SHOW(DLDataType, bits);
  SHOW(DLDataType, lanes);
  SHOW(DLTensor, data);
  SHOW(DLTensor, device);
  SHOW(DLTensor, ndim);
  SHOW(DLTensor, dtype);
  SHOW(DLTensor, shape);
  SHOW(DLTensor, strides);
  SHOW(DLTensor, byte_offset);
  SHOW(DLManagedTensor, dl_tensor);
  SHOW(DLManagedTensor, manager_ctx);
  SHOW(DLManagedTensor, deleter);
  for (const int value :
       {kDLCPU, kDLCUDA, kDLCUDAHost, kDLOpenCL, kDLVulkan, kDLMetal, kDLVPI, kDLROCM, kDLROCMHost,
        kDLExtDev, kDLCUDAManaged, kDLOneAPI, kDLWebGPU, kDLHexagon}) {
    std::printf("device %d\n", value);
  }
  for (const int value :
       {kDLInt, kDLUInt, kDLFloat, kDLOpaqueHandle, kDLBfloat, kDLComplex, kDLBool}) {
    std::printf("dtype %d\n", value);
  }
  SHOW(DLPackVersion, major);
  SHOW(DLPackVersion, minor);
  SHOW(DLManagedTensorVersioned, version);
  SHOW(DLManagedTensorVersioned, manager_ctx);
  SHOW(DLManagedTensorVersioned, deleter);
  SHOW(DLManagedTensorVersioned, flags);
  SHOW(DLManagedTensorVersioned, dl_tensor);
  SHOW(DLPackExchangeAPIHeader, version);
  SHOW(DLPackExchangeAPIHeader, prev_api);  // NOLINT(bugprone-sizeof-expression)
  SHOW(DLPackExchangeAPI, header);
  SHOW_SLOT(managed_tensor_allocator);
  SHOW_SLOT(managed_tensor_from_py_object_no_sync);
  SHOW_SLOT(managed_tensor_to_py_object_no_sync);
  SHOW_SLOT(dltensor_from_py_object_no_sync);
  SHOW_SLOT(current_work_stream);
#ifdef OFFICIAL
  const unsigned long flags[] = {DLPACK_FLAG_BITMASK_READ_ONLY, DLPACK_FLAG_BITMASK_IS_COPIED,
                                 DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED};
#else
  const unsigned long flags[] = {dlx::kReadOnly, dlx::kCopied, dlx::kPadded};
#endif
  std::printf("flags %lu %lu %lu\n", flags[0], flags[1], flags[2]);
}
