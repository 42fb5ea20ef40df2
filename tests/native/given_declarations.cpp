// A module whose declarations are the text that a test gives it, as another kit might write them.
// Its functions `e`, `f` and `g` call the global function "test.f".
#include <tvm/ffi/function.h>

#include <string>

namespace {

std::string given;

void declare(const std::string& text) { given = text; }
std::string declarations() { return given; }

}  // namespace

// NOLINTBEGIN(*-unused-parameter, bugprone-reserved-identifier)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(declare, declare);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(dlx_declarations, declarations);

extern "C" int __tvm_ffi_f(void* /*self*/, TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  const TVMFFIByteArray name{"test.f", 6};
  TVMFFIObjectHandle function = nullptr;
  TVMFFIFunctionGetGlobal(&name, &function);
  const int code = TVMFFIFunctionCall(function, arguments, count, result);
  TVMFFIObjectDecRef(function);
  return code;
}

extern "C" int __tvm_ffi_e(void* self, TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  return __tvm_ffi_f(self, arguments, count, result);
}

extern "C" int __tvm_ffi_g(void* self, TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  return __tvm_ffi_f(self, arguments, count, result);
}
// NOLINTEND(*-unused-parameter, bugprone-reserved-identifier)
