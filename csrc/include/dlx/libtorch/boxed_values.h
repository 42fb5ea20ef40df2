// The values on the dispatcher's stack as tvm-ffi's, and back, by their types in the schema.
#pragma once

#include "torch_tensors.h"

#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/string.h>

#include <cstdint>
#include <string>

DLX_BEGIN_NAMESPACE
namespace libtorch::detail {

// `type` is the argument's real_type(), since a dtype lies on the stack as an int.
inline tvm::ffi::Any unbox(const c10::IValue& value, const c10::Type& type, bool is_written,
                           Environment& environment) {
  if (value.isNone()) return {};
  if (type.kind() == c10::TypeKind::OptionalType) {
    if (value.isTensor() && !value.toTensor().defined()) return {};
    return unbox(value, *type.containedType(0), is_written, environment);
  }
  if (value.isTensor()) return environment.pass(value.toTensor(), is_written);
  if (type.kind() == c10::TypeKind::ScalarTypeType) return to_dlpack(value.toScalarType());
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (value.isBool()) return value.toBool();
  if (value.isString()) return tvm::ffi::String(value.toStringRef());
  if (value.isDevice()) return to_dlpack(value.toDevice());
  if (!value.isList()) {
    fail(ErrorKind::kType, "tvm-ffi cannot take a ", value.tagKind(), "; change the schema");
  }
  tvm::ffi::Array<tvm::ffi::Any> items;
  // By reference, since the environment borrows from the tensors in it.
  for (const c10::IValue& item : value.toListRef()) {
    items.push_back(unbox(item, *type.containedType(0), is_written, environment));
  }
  return items;
}

template <class T>
T result_as(const tvm::ffi::Any& value, const std::string& expected) {
  auto cast = value.try_cast<T>();
  if (!cast || value == nullptr) {  // tvm-ffi casts None to any object
    fail(ErrorKind::kType, "the kernel returned ", value.GetTypeKey(), ", but the schema has ",
         expected, "; make the kernel and the schema agree");
  }
  return *std::move(cast);
}

inline c10::IValue box(const tvm::ffi::Any& value, const c10::Type& type) {
  using Kind = c10::TypeKind;
  switch (type.kind()) {
    case Kind::TensorType:
      return libtorch::to_torch(result_as<tvm::ffi::Tensor>(value, "a Tensor"));
    case Kind::IntType:
    case Kind::SymIntType:
      return result_as<int64_t>(value, "an int");
    case Kind::FloatType:
      return result_as<double>(value, "a float");
    case Kind::BoolType:
      return result_as<bool>(value, "a bool");
    case Kind::StringType:
      return result_as<std::string>(value, "a str");
    case Kind::OptionalType:
      return value == nullptr ? c10::IValue() : box(value, *type.containedType(0));
    case Kind::ListType: {
      c10::impl::GenericList items(type.containedType(0));
      for (const auto& item : result_as<tvm::ffi::Array<tvm::ffi::Any>>(value, "a list")) {
        items.push_back(box(item, *type.containedType(0)));
      }
      return items;
    }
    default:
      fail(ErrorKind::kType, "a kernel cannot return a ", type.str(), "; change the schema");
  }
}

// Calls `visit` with the value if it is a tensor, and with each tensor in it if it is a list.
template <class Visit>
DLX_INLINE void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  const auto visit_one = [&](const c10::IValue& each) DLX_INLINE_LAMBDA {
    if (each.isTensor() && each.toTensor().defined()) visit(each.toTensor());
  };
  if (!value.isList()) return visit_one(value);
  for (const c10::IValue& item : value.toListRef()) visit_one(item);
}

}  // namespace libtorch::detail
DLX_END_NAMESPACE
