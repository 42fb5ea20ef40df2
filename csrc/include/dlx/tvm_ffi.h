// Declares a module's tvm-ffi functions as operators, and exports typed kernels as such functions.
// It needs neither Python nor torch. torch_dlpack_ext.load_operators reads the declarations, and so
// does <dlx/libtorch.h>.
#pragma once

#include <tvm/ffi/c_api.h>
#include <tvm/ffi/function.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <list>
#include <new>
#include <string_view>
#include <type_traits>

#include "shapes/declaration.h"
#include "tvm_ffi/tvm_ffi_frame.h"
#include "typed.h"

// Declares the function that the module exports as `name`, with the schema that custom_op would
// take. Methods of Declaration may follow, as in DLX_DECLARE_OPERATOR(...).output("out", "x");
#define DLX_DECLARE_OPERATOR(name, schema)                              \
  [[maybe_unused]] static const dlx::Declaration& dlx_declared_##name = \
      dlx::detail::declare_operator(#name, schema)

// Exports a typed kernel as the tvm-ffi function `name`, and declares it. `function` is a function
// or variants(). Then comes a name for each parameter, Out and Scratch too. As in a schema, a name
// may have a default ("eps=1e-6"), and "*" stands before those that are given only by keyword.
// Declaration::non_differentiable() may follow.
#define DLX_EXPORT_KERNEL(name, function, ...)                                                     \
  static constexpr const char* dlx_names_of_##name[] = {__VA_ARGS__};                              \
  static const auto dlx_kernel_##name =                                                            \
      dlx::detail::name_kernel<dlx::detail::count_names(dlx_names_of_##name)>(                     \
          dlx::variants(function), dlx_names_of_##name);                                           \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* given, int32_t count, \
                                                     TVMFFIAny* result) {                          \
    return dlx::detail::call_exported(#name, dlx_kernel_##name, given, count, result);             \
  }                                                                                                \
  [[maybe_unused]] static const dlx::Declaration& dlx_declared_##name =                            \
      dlx::detail::declare_kernel(#name, dlx_kernel_##name, dlx_names_of_##name)

DLX_BEGIN_NAMESPACE
namespace detail {

// One list for all source files of a module. Hidden, so that each module has its own.
DLX_HIDDEN inline std::list<Declaration>& declarations() noexcept {
  static std::list<Declaration> all;
  return all;
}

DLX_HIDDEN inline Declaration& declare_operator(const char* name, const char* schema) noexcept {
  return declarations().emplace_back(name, schema);
}

template <class Kernel, size_t kCount>
// NOLINTNEXTLINE(bugprone-exception-escape): a kernel whose types a schema lacks does not compile
DLX_HIDDEN Declaration& declare_kernel(const char* name, const Kernel& /*kernel*/,
                                       const char* const (&entries)[kCount]) noexcept {
  return declarations().emplace_back(declare_typed<Kernel>(name, {entries, entries + kCount}));
}

template <size_t kCount>
constexpr size_t count_names(const char* const (&entries)[kCount]) noexcept {
  size_t count = 0;
  for (const std::string_view entry : entries) count += entry == "*" ? 0 : 1;
  return count;
}

template <size_t kNames, class Variants, size_t kCount>
auto name_kernel(const Variants& variants, const char* const (&entries)[kCount]) noexcept {
  auto kernel = kernel_of(variants);
  static_assert(kNames == decltype(kernel)::kNamed,
                "give a name, as in \"x\", for each parameter but OnGpu and OnAnyDevice");
  auto name = kernel.names.begin();
  for (const std::string_view entry : entries) {
    if (entry != "*") *name++ = name_in(entry);
  }
  return kernel;
}

// Inside a catch block: makes the exception tvm-ffi's pending error, and returns -1.
DLX_COLD inline int raise_in_tvm_ffi(const char* name) noexcept {
  const auto raise = [name](const char* kind, const char* message) {
    const char* parts[] = {name, "(): ", message};
    TVMFFIErrorSetRaisedFromCStrParts(kind, parts, 3);
    return -1;
  };
  try {
    throw;
  } catch (const Error& error) {
    return raise(name_in_tvm_ffi(error.kind()), error.what());
  } catch (const std::bad_alloc&) {
    return raise("MemoryError", "out of memory; free some, or ask for a smaller tensor");
  } catch (const tvm::ffi::Error& error) {
    TVMFFIErrorSetRaised(const_cast<tvm::ffi::ErrorObj*>(error.get()));
    return -1;
  } catch (const std::exception& error) {
    return raise("RuntimeError", error.what());
  } catch (...) {
    return raise("RuntimeError", "an unknown C++ exception was thrown");
  }
}

template <class Kernel>
DLX_INLINE int call_exported(const char* name, const Kernel& kernel, const TVMFFIAny* given,
                             int32_t count, TVMFFIAny* result) noexcept {
  try {
    FfiFrame<Kernel> frame(kernel, given, static_cast<size_t>(count));
    TypedCall call(kernel, frame);
    if constexpr (Kernel::kOutputs != 0) {
      *reinterpret_cast<tvm::ffi::Any*>(result) = call.run();
    } else if constexpr (std::is_void_v<typename Kernel::First::Result>) {
      call.run();
    } else {
      *reinterpret_cast<tvm::ffi::Any*>(result) = pack_value(call.run());
    }
    return 0;
  } catch (...) {
    return raise_in_tvm_ffi(name);
  }
}

}  // namespace detail
DLX_END_NAMESPACE

// The tvm-ffi function dlx_declarations, which returns the module's declarations as JSON.
// NOLINTNEXTLINE(bugprone-reserved-identifier): tvm-ffi looks for this prefix
extern "C" TVM_FFI_DLL_EXPORT DLX_KEPT inline int __tvm_ffi_dlx_declarations(
    void* /*self*/, const TVMFFIAny* /*given*/, int32_t /*count*/, TVMFFIAny* result) noexcept {
  try {
    const auto& all = dlx::detail::declarations();
    *reinterpret_cast<tvm::ffi::Any*>(result) = dlx::detail::Listing::of({all.begin(), all.end()});
    return 0;
  } catch (...) {
    return dlx::detail::raise_in_tvm_ffi("dlx_declarations");
  }
}
