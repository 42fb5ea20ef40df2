// tvm-ffi kernels in a libtorch program, which needs no Python. Include it before torch's headers,
// or link the CMake target dlx::libtorch, which puts the right dlpack.h first.
#pragma once

#include "libtorch/no_gradient.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <tvm/ffi/extra/json.h>
#include <tvm/ffi/extra/module.h>

#include <algorithm>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "shapes/declaration.h"

DLX_BEGIN_NAMESPACE
namespace libtorch {
namespace detail {

inline JsonArray read_declarations(const tvm::ffi::Module& module) {
  const auto list = module->GetFunction("dlx_declarations");
  JsonArray operators;
  if (list.has_value()) {
    const auto text = list.value()().try_cast<tvm::ffi::String>();
    if (text) check_nesting({text->data(), text->size()}, "the text of the declarations");
    tvm::ffi::String problem;  // with it, Parse gives None instead of throwing
    const auto all =
        checked_cast<JsonObject>(tvm::ffi::json::Parse(text.value_or(""), &problem), "version");
    const auto version = member<int64_t>(all, "version");
    if (version != dlx::detail::kDeclarationVersion) {
      fail(ErrorKind::kValue, "the declarations have version ", version, ", but this kit reads ",
           dlx::detail::kDeclarationVersion, "; build the program with a later kit");
    }
    operators = member<JsonArray>(all, "operators");
  }
  if (operators.empty()) {
    fail(ErrorKind::kValue, "the module declares no operator; ",
         "use DLX_DECLARE_OPERATOR or DLX_EXPORT_KERNEL in its source");
  }
  return operators;
}

inline void define(torch::Library& library, const std::string& name, const JsonObject& declared,
                   const tvm::ffi::Module& module) {
  if (c10::Dispatcher::singleton().findSchema({name, ""})) {
    fail(ErrorKind::kValue, "it is already defined, from Python or from C++; ",
         "load the module once, or under another namespace");
  }
  const auto function = module->GetFunction(member<tvm::ffi::String>(declared, "name"));
  if (!function.has_value()) {
    fail(ErrorKind::kValue, "the module has no function of that name; ",
         "export one with TVM_FFI_DLL_EXPORT_TYPED_FUNC");
  }
  auto kernel = std::make_unique<DeclaredOperator>(name, declared, function.value());
  auto autograd = std::make_unique<NoGradient>(kernel->schema(), declared);
  using torch::CppFunction;
  library.def(c10::FunctionSchema(kernel->schema()));
  library.impl(name.c_str(), c10::DispatchKey::CompositeExplicitAutograd,
               CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  library.impl(name.c_str(), c10::DispatchKey::Autograd,
               CppFunction::makeFromBoxedFunctor(std::move(autograd)));
}

// Torch's parser of schemas writes several lines.
[[noreturn]] inline void fail_to_define(const std::string& name, std::string cause) {
  std::replace(cause.begin(), cause.end(), '\n', ' ');
  fail(ErrorKind::kValue, "cannot define ", name, ": ", cause);
}

// An argument of call() as tvm-ffi takes it.
template <class T>
decltype(auto) pass(Environment& environment, const T& value) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    return environment.pass(value, true);
  } else if constexpr (std::is_same_v<T, std::optional<at::Tensor>>) {
    return value ? environment.pass(*value, true) : tvm::ffi::AnyView();
  } else if constexpr (std::is_convertible_v<const T&, c10::ArrayRef<at::Tensor>>) {
    tvm::ffi::Array<tvm::ffi::Any> items;
    for (const at::Tensor& each : value) items.push_back(environment.pass(each, true));
    return items;
  } else if constexpr (std::is_same_v<T, c10::ScalarType> || std::is_same_v<T, c10::Device>) {
    return to_dlpack(value);
  } else {
    return (value);
  }
}

}  // namespace detail

// Registers each operator that the module declares with torch's dispatcher, as `space::name`, for
// the life of the process. If one of them cannot be defined, none is, and it throws an Error.
inline void load_operators(const std::string& space, const tvm::ffi::Module& module) {
  std::string name = space;
  try {
    // Its destructor takes back all that it has defined.
    auto library = std::make_unique<torch::Library>(torch::Library::FRAGMENT, space, std::nullopt,
                                                    __FILE__, __LINE__);
    for (const auto& each : detail::read_declarations(module)) {
      const auto declared = detail::checked_cast<detail::JsonObject>(each, "operators");
      name = space + "::" + detail::member<std::string>(declared, "name");
      detail::define(*library, name, declared, module);
    }
    static_cast<void>(library.release());  // NOLINT(bugprone-unused-return-value)
  } catch (const c10::Error& error) {
    detail::fail_to_define(name, error.what_without_backtrace());
  } catch (const std::exception& error) {
    detail::fail_to_define(name, error.what());
  }
}

// The same for the shared library at `path`.
inline void load_operators(const std::string& space, const std::filesystem::path& path) {
  if (!std::filesystem::is_regular_file(path)) {
    fail(ErrorKind::kValue, "there is no file ", path.string(), "; give a shared library's path");
  }
  // With a bare file name, the system would search its own folders instead of the current one.
  load_operators(space, tvm::ffi::Module::LoadFromFile(std::filesystem::absolute(path).string()));
}

// Calls any tvm-ffi function, which gets torch's current stream and allocator. It converts an
// at::Tensor, also in a std::optional or a std::vector, a ScalarType and a Device, and passes other
// arguments as they are. Autograd does not see the call. For a returned tensor, use to_torch().
template <class... Arguments>
tvm::ffi::Any call(const tvm::ffi::Function& function, const Arguments&... arguments) {
  detail::Environment environment;
  return function(detail::pass(environment, arguments)...);
}

}  // namespace libtorch
DLX_END_NAMESPACE
