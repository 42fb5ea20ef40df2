// tvm-ffi as the caller of a typed kernel: it unpacks the arguments, allocates, and packs results.
#pragma once

#include <tvm/ffi/any.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/string.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "../core/host.h"
#include "../core/view.h"
#include "../typed/typed_call.h"
#include "../typed/typed_declaration.h"

DLX_BEGIN_NAMESPACE
namespace detail {

template <class T>
inline constexpr bool kIsSize = false;
template <char kName>
inline constexpr bool kIsSize<Size<kName>> = true;

// Whether an argument or a result of this type can pass through both tvm-ffi and a schema.
template <class T>
constexpr bool is_plain_value() noexcept {
  if constexpr (kIsOptional<T>) {
    return is_plain_value<typename T::value_type>();
  } else if constexpr (kIsList<T>) {
    using Item = typename T::value_type;
    return std::is_same_v<T, std::vector<Item>> && is_plain_value<Item>();
  } else {
    return (std::is_arithmetic_v<T> && !std::is_same_v<T, char>) || kIsSize<T> ||
           std::is_same_v<T, std::string>;
  }
}

[[noreturn]] DLX_COLD inline void fail_type(tvm::ffi::AnyView given, const std::string& name,
                                            const char* expected) {
  if (given.type_index() == kTVMFFINone) {
    fail(ErrorKind::kType, name, " is None, but is not optional; pass a value");
  }
  fail(ErrorKind::kType, name, " has the type ", given.GetTypeKey(), ", but must be ", expected,
       "; convert it");
}

template <class T>
DLX_INLINE T cast_value(tvm::ffi::AnyView given, const std::string& name, const char* expected) {
  auto value = given.try_cast<T>();
  // tvm-ffi casts None to any object.
  if (DLX_UNLIKELY(!value || given.type_index() == kTVMFFINone)) fail_type(given, name, expected);
  return *std::move(value);
}

template <class T>
T unpack_value(tvm::ffi::AnyView given, const std::string& name) {
  static_assert(is_plain_value<T>(),
                "beside tensors and sizes, an exported kernel takes numbers, bool and std::string, "
                "also in std::optional and std::vector");
  if constexpr (kIsOptional<T>) {
    if (given.type_index() == kTVMFFINone) return std::nullopt;
    return unpack_value<typename T::value_type>(given, name);
  } else if constexpr (kIsList<T>) {
    T items;
    for (const auto& item : cast_value<tvm::ffi::Array<tvm::ffi::Any>>(given, name, "a list")) {
      items.push_back(unpack_value<typename T::value_type>(item, name));
    }
    return items;
  } else if constexpr (std::is_same_v<T, std::string>) {
    return cast_value<T>(given, name, "a str");
  } else if constexpr (std::is_same_v<T, bool>) {
    return cast_value<T>(given, name, "a bool");
  } else if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(cast_value<double>(given, name, "a float"));
  } else if constexpr (kIsSize<T>) {
    return {cast_value<int64_t>(given, name, "an int")};
  } else {
    const auto wide = cast_value<int64_t>(given, name, "an int");
    const auto number = static_cast<T>(wide);
    if (DLX_UNLIKELY(static_cast<int64_t>(number) != wide || (std::is_unsigned_v<T> && wide < 0))) {
      fail(ErrorKind::kValue, name, " is ", wide, ", which its C++ type cannot hold; pass another");
    }
    return number;
  }
}

template <class T>
tvm::ffi::Any pack_value(const T& value) {
  if constexpr (kIsOptional<T>) {
    return value ? pack_value(*value) : tvm::ffi::Any();
  } else if constexpr (kIsTuple<T>) {
    const auto pack = [](const auto&... items) {
      return tvm::ffi::Array<tvm::ffi::Any>{pack_value(items)...};
    };
    return std::apply(pack, value);
  } else if constexpr (kIsList<T>) {
    tvm::ffi::Array<tvm::ffi::Any> items;
    for (const auto& item : value) items.push_back(pack_value(item));
    return items;
  } else {
    static_assert(is_plain_value<T>(),
                  "an exported kernel returns numbers, bool or std::string, also in std::optional, "
                  "std::vector or std::tuple");
    return value;
  }
}

class PassedTensor : public View {
 public:
  PassedTensor() noexcept {}  // NOLINT(modernize-use-equals-default): must not zero the description

  DLX_INLINE void read(const TVMFFIAny& given, const std::string& name) {
    if (given.type_index == kTVMFFITensor) {
      tensor_ = *TVMFFITensorGetDLTensorPtr(given.v_obj);
    } else if (given.type_index == kTVMFFIDLTensorPtr && given.v_ptr != nullptr) {
      tensor_ = *static_cast<const DLTensor*>(given.v_ptr);
    } else {
      fail_type(tvm::ffi::AnyView::CopyFromTVMFFIAny(given), name, "a tensor");
    }
    check_header(tensor_);
  }
};

// The Frame of a TypedCall. The caller passes each argument, and before those all Outs or none.
template <class Kernel>
class FfiFrame {
  using First = typename Kernel::First;

  // Nothing is kept in the tuple for a parameter that is a tensor.
  template <size_t kAt>
  static constexpr bool kIsValue =
      First::kParameters[kAt].is_passed() && !First::kParameters[kAt].is_input();
  template <size_t kAt>
  using Value =
      std::conditional_t<kIsValue<kAt>, std::decay_t<typename First::template Type<kAt>>, bool>;
  template <size_t... kAt>
  static std::tuple<Value<kAt>...> values_for(std::index_sequence<kAt...>);

 public:
  using Owner = std::optional<tvm::ffi::Tensor>;
  using Outputs = tvm::ffi::Any;

  DLX_INLINE FfiFrame(const Kernel& kernel, const TVMFFIAny* given, size_t count)
      : has_outputs_(count != Kernel::kPassed) {
    if (DLX_UNLIKELY(has_outputs_ && count != Kernel::kPassed + Kernel::kOutputs)) {
      fail(ErrorKind::kType, "it takes ", Kernel::kPassed, " arguments, but got ", count,
           "; pass each one, also those that have a default");
    }
    passed_ = given + (count - Kernel::kPassed);
    for_each_index<Kernel::kNamed>([&](auto at) DLX_INLINE_LAMBDA {
      constexpr size_t kAt = decltype(at)::value;
      constexpr const TypedParameter& kParameter = First::kParameters[kAt];
      if constexpr (kIsValue<kAt>) {
        const auto any = tvm::ffi::AnyView::CopyFromTVMFFIAny(this->template passed<kAt>());
        std::get<kAt>(values_) = unpack_value<Value<kAt>>(any, kernel.names[kAt]);
      } else if constexpr (kParameter.is_input()) {
        if (kParameter.is_optional && !this->template has<kAt>()) return;
        tensors_[kAt].read(this->template passed<kAt>(), kernel.names[kAt]);
      } else if constexpr (kParameter.is_output()) {
        constexpr size_t kOutput = First::count(&TypedParameter::is_output, kAt);
        if (has_outputs_) tensors_[kAt].read(given[kOutput], kernel.names[kAt]);
      }
    });
  }

  template <size_t kAt>
  DLX_INLINE auto& value() noexcept {
    return std::get<kAt>(values_);
  }
  template <size_t kAt>
  DLX_INLINE bool has() const noexcept {
    return passed<kAt>().type_index != kTVMFFINone;
  }
  template <size_t kAt>
  DLX_INLINE const View& tensor() const noexcept {
    return tensors_[kAt];
  }
  template <size_t kAt>
  DLX_INLINE const View* output() const noexcept {
    return has_outputs_ ? &tensors_[kAt] : nullptr;
  }

  static void accept() noexcept {}

  static void* stream(DLDevice device) {
    if (is_host(device.device_type)) return nullptr;
    return TVMFFIEnvGetStream(device.device_type, device.device_id);
  }

  // A caller that has set no allocator, as NumPy has not, still gets CPU memory.
  static uintptr_t allocate(Owner& owner, const Extents& shape, DLDataType dtype, DLDevice device) {
    using tvm::ffi::Tensor;
    const auto rank = static_cast<int32_t>(shape.size());
    const DLTensor wanted{nullptr, device, rank, dtype, const_cast<int64_t*>(shape.data()),
                          nullptr, 0};
    owner = TVMFFIEnvGetDLPackManagedTensorAllocator() == nullptr
                ? Tensor::FromDLPackVersioned(allocate_host(wanted).release())
                : Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, {shape.data(), shape.size()}, dtype,
                                       device);
    return reinterpret_cast<uintptr_t>(owner->data_ptr()) + owner->byte_offset();
  }

  template <class Function>
  DLX_INLINE static decltype(auto) invoke(const Function& kernel) {
    return kernel();
  }

  // NOLINTBEGIN(bugprone-unchecked-optional-access): each was allocated, unless the caller gave it
  DLX_INLINE Outputs deliver(std::array<Owner, Kernel::kOutputs>& outputs) const {
    if (has_outputs_) return {};
    if (Kernel::kOutputs == 1) return *std::move(outputs[0]);
    tvm::ffi::Array<tvm::ffi::Any> results;
    for (Owner& each : outputs) results.push_back(*std::move(each));
    return results;
  }
  // NOLINTEND(bugprone-unchecked-optional-access)

 private:
  template <size_t kAt>
  DLX_INLINE const TVMFFIAny& passed() const noexcept {
    constexpr size_t kPassed = First::count(&TypedParameter::is_passed, kAt);
    return passed_[kPassed];
  }

  bool has_outputs_;
  const TVMFFIAny* passed_;
  PassedTensor tensors_[Kernel::kNamed];
  decltype(values_for(std::make_index_sequence<Kernel::kNamed>())) values_;
};

}  // namespace detail
DLX_END_NAMESPACE
