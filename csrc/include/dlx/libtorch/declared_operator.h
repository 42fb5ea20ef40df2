// One declaration as an operator: its schema, and the kernel that torch's dispatcher calls.
#pragma once

#include "boxed_values.h"

#include <torch/library.h>
#include <tvm/ffi/container/map.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../shapes/declared_shapes.h"

DLX_BEGIN_NAMESPACE
namespace libtorch::detail {

using JsonObject = tvm::ffi::Map<tvm::ffi::String, tvm::ffi::Any>;
using JsonArray = tvm::ffi::Array<tvm::ffi::Any>;

// tvm-ffi itself would cast a null to any object.
template <class T>
T checked_cast(const tvm::ffi::Any& json, const char* key) {
  auto value = json.try_cast<T>();
  if (!value || json == nullptr) {
    fail(ErrorKind::kValue, "the declarations are damaged at \"", key, "\"; rebuild the module");
  }
  return *std::move(value);
}

// Empty where the object lacks a member that is not required.
template <class T>
T member(const JsonObject& object, const char* key, bool is_required = true) {
  if (object.count(key) != 0) return checked_cast<T>(object.at(key), key);
  return is_required ? checked_cast<T>({}, key) : T();
}

// The parsers of schemas and of JSON recurse, and would overflow the stack. A type such as
// `int[]?[]` is nested without being deep in brackets, so each mark counts too.
inline void check_nesting(std::string_view text, const char* subject) {
  constexpr int kMostNested = 32;
  int depth = 0;
  int marks = 0;
  char quote = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const auto is_in = [&](std::string_view set) { return set.find(text[at]) != set.npos ? 1 : 0; };
    if (quote != 0) {
      if (text[at] == quote) quote = 0;
      at += is_in("\\");
      continue;
    }
    if (is_in("\"'") != 0) quote = text[at];
    depth += is_in("([{") - is_in(")]}");
    marks = text[at] == ',' ? 0 : marks + is_in("([{?");
    if (depth > kMostNested || marks > kMostNested) {
      fail(ErrorKind::kValue, subject, " is nested more than ", kMostNested, " deep; flatten it");
    }
  }
}

inline c10::FunctionSchema parse_schema(const std::string& text) {
  check_nesting(text, "the schema");
  c10::FunctionSchema schema = torch::schema(text.c_str());
  std::set<std::string> names;
  for (const c10::Argument& each : schema.arguments()) {
    if (!names.insert(each.name()).second) {
      fail(ErrorKind::kValue, "the schema has several parameters named ", each.name(),
           "; rename them");
    }
  }
  return schema;
}

inline bool is_mutated(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// Whether the argument is one value of that kind. It may be optional.
inline bool is_one(const c10::Argument& argument, c10::TypeKind kind) {
  const c10::Type& type = *argument.real_type();
  return (type.kind() == c10::TypeKind::OptionalType ? *type.containedType(0) : type).kind() ==
         kind;
}

// A call's arguments, as DeclaredShapes reads them.
struct BoxedArguments {
  bool is_none(size_t at) const {
    return values[at].isTensor() ? !values[at].toTensor().defined() : !is_number(at);
  }
  bool is_number(size_t at) const { return values[at].isInt(); }
  int64_t number(size_t at) const { return values[at].toInt(); }
  Extents shape(size_t at) const {
    const c10::IntArrayRef sizes = values[at].toTensor().sizes();
    return {sizes.data(), sizes.size()};
  }

  const c10::IValue* values;
};

// What a declaration has under "outputs" for one name.
struct DeclaredOutput {
  std::string name;
  std::optional<size_t> like;   // the operator's argument: a tensor, or a dtype
  c10::ScalarType dtype{};      // where there is no such argument
  std::optional<size_t> shape;  // its number among the outputs of DeclaredShapes
};

class DeclaredOperator : public c10::OperatorKernel {
  using Texts = tvm::ffi::Map<tvm::ffi::String, tvm::ffi::String>;

 public:
  DeclaredOperator(const std::string& name, const JsonObject& declared, tvm::ffi::Function function)
      : function_(std::move(function)),
        own_(parse_schema(name + member<std::string>(declared, "schema"))),
        schema_(own_) {
    const auto outputs = member<JsonObject>(declared, "outputs", false);
    std::vector<std::string> names;
    for (const auto& each : outputs) names.emplace_back(each.first);
    take_out(names);
    const auto shapes = member<Texts>(declared, "shapes", false);
    for (const std::string& each : names) {
      std::optional<size_t> shape;
      if (shapes.count(each) != 0) {
        shape = shapes_.output_count();
        shapes_.add_output(each, std::string(shapes.at(each)));
      }
      outputs_.push_back(read_output({each, std::nullopt, {}, shape}, outputs));
    }
    read_inputs(shapes, names);
    has_shapes_or_outputs_ = !shapes.empty() || !outputs.empty();
  }

  // The operator's, which returns the outputs instead of taking them.
  const c10::FunctionSchema& schema() const noexcept { return schema_; }

  void operator()(const c10::OperatorHandle& /*self*/, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    const size_t count = schema_.arguments().size();
    c10::SmallVector<c10::IValue, 4> results;
    try {
      call(stack->data() + (stack->size() - count), results);
    } catch (const Error& error) {
      fail(error.kind(), schema_.name(), "(): ", error.what());
    }
    for (size_t at = 0; at < count; ++at) stack->pop_back();
    for (c10::IValue& each : results) stack->push_back(std::move(each));
  }

 private:
  using Results = c10::SmallVectorImpl<c10::IValue>;

  // Where the function's argument comes from.
  struct Source {
    bool is_output;
    size_t position;  // among the outputs, or the operator's arguments
    bool is_written;
  };

  void take_out(const std::vector<std::string>& outputs) {
    std::vector<c10::Argument> kept;
    for (const c10::Argument& each : own_.arguments()) {
      const auto output = std::find(outputs.begin(), outputs.end(), each.name());
      if (output != outputs.end() && each.type()->kind() == c10::TypeKind::TensorType) {
        sources_.push_back({true, static_cast<size_t>(output - outputs.begin()), true});
      } else {
        sources_.push_back({false, kept.size(), is_mutated(each)});
        if (is_mutated(each)) mutated_.push_back(kept.size());
        kept.push_back(each);
      }
    }
    if (outputs.empty()) return;
    if (kept.size() + outputs.size() != own_.arguments().size() || !own_.returns().empty()) {
      fail(ErrorKind::kValue, "with `outputs`, the schema must have each as a Tensor argument, ",
           "and return (); make them agree");
    }
    schema_ = own_.cloneWithArguments(kept).cloneWithReturns({outputs.size(), c10::Argument()});
  }

  void read_inputs(const Texts& shapes, const std::vector<std::string>& outputs) {
    const std::vector<c10::Argument>& arguments = schema_.arguments();
    const auto add = [&](size_t at, const std::string& shape) {
      const bool is_optional = arguments[at].type()->kind() == c10::TypeKind::OptionalType;
      shapes_.add_input(arguments[at].name(), shape, at, is_optional);
    };
    for (size_t at = 0; at < arguments.size(); ++at) {
      if (shapes.count(arguments[at].name()) != 0) add(at, shapes.at(arguments[at].name()));
    }
    for (const auto& [name, shape] : shapes) {
      const std::optional<int> at = schema_.argumentIndexWithName(std::string(name));
      if (at ? !is_one(arguments[*at], c10::TypeKind::TensorType)
             : std::count(outputs.begin(), outputs.end(), std::string(name)) == 0) {
        fail(ErrorKind::kValue, "`shapes` has ", std::string(name),
             ", which is no Tensor argument; name one");
      }
    }
    for (size_t at = 0; at < arguments.size(); ++at) {
      const c10::Argument& each = arguments[at];
      if (is_one(each, c10::TypeKind::TensorType) || !shapes_.has_name(each.name())) continue;
      if (!is_one(each, c10::TypeKind::IntType) && !is_one(each, c10::TypeKind::SymIntType)) {
        fail(ErrorKind::kValue, "`shapes` has the size ", each.name(),
             ", but the argument of that name is no int; make it one, or rename the size");
      }
      add(at, each.name());
    }
    shapes_.check();
  }

  DeclaredOutput read_output(DeclaredOutput output, const JsonObject& outputs) const {
    const std::string& name = output.name;
    bool gives_shape = false;
    if (const auto like = outputs.at(name).try_cast<std::string>()) {
      const std::optional<int> at = schema_.argumentIndexWithName(*like);
      gives_shape = at && schema_.arguments()[*at].type()->kind() == c10::TypeKind::TensorType;
      if (!at ||
          (!gives_shape && !is_one(schema_.arguments()[*at], c10::TypeKind::ScalarTypeType))) {
        fail(ErrorKind::kValue, "`outputs` says that ", name, " is like ", *like,
             "; name a Tensor or a ScalarType argument");
      }
      output.like = *at;
    } else {
      output.dtype =
          dtype_named(member<std::string>(member<JsonObject>(outputs, name.c_str()), "dtype"));
    }
    if (!gives_shape && !output.shape) {
      fail(ErrorKind::kValue, "`outputs` gives ", name,
           " only a dtype; give its shape in `shapes`");
    }
    return output;
  }

  static c10::ScalarType dtype_named(const std::string& name) {
    for (uint8_t code = 0; code <= dlx::detail::kLastNamedCode; ++code) {
      for (const uint8_t bits : {4, 8, 16, 32, 64, 128}) {
        const DLDataType dtype{code, bits, static_cast<uint16_t>(code == 17 ? 2 : 1)};
        const bool has_any_width = code < kDLBool || code > 17;
        if (!has_any_width && bits * dtype.lanes != 8) continue;
        if (dlx::detail::json_dtype(dtype) == '"' + name + '"') return at::toScalarType(dtype);
      }
    }
    fail(ErrorKind::kValue, "`outputs` has the dtype ", name, ", which torch lacks; use another");
  }

  at::Tensor allocate(const DeclaredOutput& output, const c10::IValue* values,
                      const NamedSizes& sizes) const {
    const c10::IValue like = output.like ? values[*output.like] : c10::IValue(output.dtype);
    at::Tensor model = like.isTensor() ? like.toTensor() : at::Tensor();
    for (size_t at = 0; !like.isTensor() && at < schema_.arguments().size(); ++at) {
      for_each_tensor(values[at], [&](const at::Tensor& each) {
        if (!model.defined()) model = each;
      });
    }
    if (!model.defined()) {
      fail(ErrorKind::kType, "no tensor gives the output ", output.name, " a device; pass one");
    }
    const c10::ScalarType dtype = like.isInt() ? like.toScalarType() : model.scalar_type();
    const auto options = at::dtype(dtype).device(model.device());
    if (!output.shape) return at::empty(model.sizes(), options);
    c10::DimVector shape;
    shapes_.append_shape(*output.shape, sizes, shape);
    return at::empty(shape, options);
  }

  DLX_NOINLINE void prepare(const c10::IValue* values, Results& results) const {
    NamedSizes sizes;
    shapes_.match(BoxedArguments{values}, sizes);
    for (const DeclaredOutput& each : outputs_) results.emplace_back(allocate(each, values, sizes));
  }

  DLX_INLINE void call(const c10::IValue* values, Results& results) const {
    if (has_shapes_or_outputs_) prepare(values, results);
    Environment environment;
    c10::SmallVector<tvm::ffi::AnyView, 16> passed;
    c10::SmallVector<tvm::ffi::Any, 16> owned;  // what is no plain tensor
    try {
      for (const Source& source : sources_) {
        const c10::IValue& value = (source.is_output ? results.data() : values)[source.position];
        if (value.isTensor() && value.toTensor().defined()) {
          passed.push_back(environment.pass(value.toTensor(), source.is_written));
        } else {
          const c10::Type& type = *own_.arguments()[passed.size()].real_type();
          passed.push_back(owned.emplace_back(unbox(value, type, source.is_written, environment)));
        }
      }
    } catch (const Error& error) {
      fail(error.kind(), own_.arguments()[passed.size()].name(), ": ", error.what());
    }
    // Before the kernel runs, since it may fail after it has begun to write.
    for (const size_t position : mutated_) {
      for_each_tensor(values[position], [](const at::Tensor& tensor) {
        if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
      });
    }
    tvm::ffi::Any returned;
    function_.CallPacked(passed.data(), static_cast<int32_t>(passed.size()), &returned);
    if (DLX_UNLIKELY(!own_.returns().empty() || returned != nullptr)) {
      take_results(returned, values, results);
    }
  }

  DLX_NOINLINE void take_results(const tvm::ffi::Any& returned, const c10::IValue* values,
                                 Results& results) const {
    using Items = tvm::ffi::Array<tvm::ffi::Any>;
    const std::vector<c10::Argument>& expected = own_.returns();
    const Items items =
        expected.size() > 1 ? result_as<Items>(returned, "several results") : Items{returned};
    if (items.size() != expected.size()) {
      fail(ErrorKind::kType, "the kernel returned ", items.size(), " values, but the schema has ",
           expected.size(), "; make the kernel and the schema agree");
    }
    for (const c10::Argument& each : expected) {
      c10::IValue result = box(items[static_cast<int64_t>(results.size())], *each.type());
      const auto refuse_alias = [&](const at::Tensor& other) {
        for_each_tensor(result, [&](const at::Tensor& own) {
          if (addresses_of(*own.storage().unsafeGetStorageImpl())
                  .meet(addresses_of(*other.storage().unsafeGetStorageImpl()))) {
            fail(ErrorKind::kRuntime,
                 "a result shares memory with an argument or another result; return a copy");
          }
        });
      };
      for (size_t at = 0; at < own_.arguments().size(); ++at) {
        const c10::AliasInfo* alias = own_.arguments()[at].alias_info();
        if (each.alias_info() == nullptr) {
          for_each_tensor(values[at], refuse_alias);
        } else if (is_mutated(each) && alias != nullptr && *alias == *each.alias_info()) {
          result = values[at];  // torch wants the very tensor back
        }
      }
      if (each.alias_info() == nullptr) {
        for (const c10::IValue& earlier : results) for_each_tensor(earlier, refuse_alias);
      }
      results.push_back(std::move(result));
    }
  }

  tvm::ffi::Function function_;
  c10::FunctionSchema own_;  // the function's, which takes the outputs
  c10::FunctionSchema schema_;
  std::vector<Source> sources_;
  std::vector<size_t> mutated_;  // among the operator's arguments
  std::vector<DeclaredOutput> outputs_;
  DeclaredShapes shapes_;
  bool has_shapes_or_outputs_;
};

}  // namespace libtorch::detail
DLX_END_NAMESPACE
