// One call of a typed kernel, whoever the caller is: choose a variant, check, allocate and run.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "matching.h"
#include "parameters.h"
#include "typed_kernel.h"

DLX_BEGIN_NAMESPACE
namespace detail {

// Says which argument rules out the last of the variants. `arguments` has NULL for all but tensors.
[[noreturn]] DLX_COLD inline void fail_no_variant(std::vector<const TypedParameter*> variants,
                                                  const std::vector<const View*>& arguments,
                                                  const std::string* names, DLDevice device) {
  for (size_t at = 0; at < arguments.size(); ++at) {
    if (arguments[at] == nullptr) continue;
    if (variants.empty()) {
      fail(ErrorKind::kValue, names[at], " is on ", to_string(device),
           ", where this kernel does not run; move the tensors");
    }
    std::vector<const TypedParameter*> fitting;
    std::string expected;
    for (auto variant = variants.begin(); variant != variants.end(); ++variant) {
      const DLDataType dtype = (*variant)[at].dtype;
      const auto repeats = [&](const TypedParameter* other) {
        return same(other[at].dtype, dtype);
      };
      if (same(dtype, arguments[at]->dtype())) fitting.push_back(*variant);
      if (std::any_of(variants.begin(), variant, repeats)) continue;
      expected += (expected.empty() ? "" : " or ") + to_string(dtype);
    }
    if (fitting.empty()) {
      fail(ErrorKind::kType, names[at], " has dtype ", to_string(arguments[at]->dtype()),
           ", but must have ", expected, "; convert it");
    }
    variants = std::move(fitting);
  }
  fail(ErrorKind::kRuntime, "no variant of the kernel fits");
}

// Calls `visit` with the position of each input that is not None.
template <class Kernel, class Frame, class Visit>
DLX_INLINE void for_each_input(const Frame& frame, const Visit& visit) {
  for_each_index<Kernel::kNamed>([&](auto at) DLX_INLINE_LAMBDA {
    if constexpr (Kernel::First::kParameters[at].is_input()) {
      if (!Kernel::First::kParameters[at].is_optional || frame.template has<at>()) visit(at);
    }
  });
}

// The same for the inputs of one kind.
template <class Kernel, Kind kKind, class Frame, class Visit>
DLX_INLINE void for_each_input(const Frame& frame, const Visit& visit) {
  for_each_input<Kernel>(frame, [&](auto at) DLX_INLINE_LAMBDA {
    if constexpr (Kernel::First::kParameters[at].kind == kKind) visit(at);
  });
}

// A `Frame` stands for the caller. `kAt` is a parameter's position in the kernel's signature.
//   has<kAt>(), tensor<kAt>()   whether an input is given, and its View
//   value<kAt>()                an argument that is no tensor
//   output<kAt>()               the View of an Out that the caller gives; NULL to allocate it
//   accept()                    is told once the arguments have passed all checks
//   allocate(owner, shape, dtype, device)   fills an Owner, and returns the address
//   stream(device)              the caller's current one
//   invoke(kernel)              calls the lambda, and returns what it does
//   deliver(owners)             makes the Outputs from an array of the Outs' owners
template <class Kernel, class Frame>
class TypedCall {
  using First = typename Kernel::First;
  using Variants = decltype(Kernel::functions);
  using Owner = typename Frame::Owner;

 public:
  using Result =
      std::conditional_t<Kernel::kOutputs == 0, typename First::Result, typename Frame::Outputs>;

  DLX_INLINE TypedCall(const Kernel& kernel, Frame& frame) : kernel_(kernel), frame_(frame) {}

  DLX_INLINE Result run() { return run_from_variant<0>(common_device()); }

 private:
  template <size_t kAt>
  DLX_INLINE const View& argument() const noexcept {
    return frame_.template tensor<kAt>();
  }
  template <size_t kAt>
  DLX_INLINE const View* output() const noexcept {
    return frame_.template output<kAt>();
  }
  DLX_INLINE const char* name(size_t at) const noexcept { return kernel_.names[at].c_str(); }

  template <class Visit>
  DLX_INLINE void for_each_input(const Visit& visit) const {
    detail::for_each_input<Kernel>(frame_, visit);
  }

  // Calls `visit` with the position and the View of each input and output that the caller gave.
  template <class Visit>
  DLX_INLINE void for_each_tensor(const Visit& visit) const {
    for_each_input([&](auto at) DLX_INLINE_LAMBDA { visit(at, this->template argument<at>()); });
    for_each_index<Kernel::kNamed>([&](auto at) DLX_INLINE_LAMBDA {
      if constexpr (First::kParameters[at].is_output()) {
        if (const View* given = this->template output<at>()) visit(at, *given);
      }
    });
  }

  DLX_INLINE DLDevice common_device() {
    DLDevice device = kCpu;
    size_t first = Kernel::kNamed;
    for_each_tensor([&](auto at, const View& view) DLX_INLINE_LAMBDA {
      const DLDevice own = place_of(view);
      if (first == Kernel::kNamed) {
        device = own;
        first = at;
      } else if (DLX_UNLIKELY(!same(own, device))) {
        fail(ErrorKind::kValue, name(at), " is on ", to_string(own), ", but ", name(first),
             " is on ", to_string(device), "; move them to one device");
      }
    });
    return device;
  }

  template <size_t kVariant>
  DLX_INLINE Result run_from_variant(DLDevice device) {
    if constexpr (kVariant == std::tuple_size_v<Variants>) {
      refuse(device);
    } else {
      const auto function = std::get<kVariant>(kernel_.functions);
      using Variant = TypedSignature<std::remove_const_t<decltype(function)>>;
      bool fits = Variant::runs_on(device.device_type);
      for_each_input([&](auto at) DLX_INLINE_LAMBDA {
        fits &= same(this->template argument<at>().dtype(), Variant::kParameters[at].dtype);
      });
      if (!fits) return run_from_variant<kVariant + 1>(device);
      return run_variant(function, device, std::make_index_sequence<Variant::kParameters.size()>());
    }
  }

  [[noreturn]] DLX_COLD void refuse(DLDevice device) {
    std::vector<const TypedParameter*> variants;
    for_each_index<std::tuple_size_v<Variants>>([&](auto at) {
      using Variant = TypedSignature<std::tuple_element_t<at, Variants>>;
      if (Variant::runs_on(device.device_type)) variants.push_back(Variant::kParameters.data());
    });
    std::vector<const View*> arguments(Kernel::kNamed);
    for_each_input([&](auto at) { arguments[at] = &this->template argument<at>(); });
    fail_no_variant(std::move(variants), arguments, kernel_.names.data(), device);
  }

  // The kernel's argument. For a device or an output that is not given it is only room, which is
  // filled later.
  template <class Type, size_t kAt>
  DLX_INLINE decltype(auto) match(NamedSizes& named) {
    using Value = std::decay_t<Type>;
    constexpr const TypedParameter& kParameter = Described<Value>::kValue;
    if constexpr (kParameter.kind == Kind::kScalar) {
      return static_cast<Type&&>(frame_.template value<kAt>());
    } else if constexpr (kParameter.kind == Kind::kSize) {
      if (const std::optional size(frame_.template value<kAt>()); size.has_value()) {
        named.match_number(kParameter.axes[0], size->value, name(kAt));
      }
      return Value(frame_.template value<kAt>());
    } else if constexpr (kParameter.is_input()) {
      if constexpr (kParameter.is_optional) {
        if (!frame_.template has<kAt>()) return Value();
      }
      return Value(
          match_tensor<typename Described<Value>::Tensor>(argument<kAt>(), name(kAt), named));
    } else {
      if constexpr (kParameter.is_output()) {
        if (const View* given = output<kAt>()) return match_output<Value>(*given, kAt, named);
      }
      return Value();
    }
  }

  template <class Typed>
  DLX_INLINE Typed match_output(const View& given, size_t at, NamedSizes& named) {
    constexpr DLDataType kDType = Described<Typed>::kValue.dtype;
    if (DLX_UNLIKELY(!same(given.dtype(), kDType))) {
      fail(ErrorKind::kType, name(at), " has dtype ", to_string(given.dtype()), ", but must have ",
           to_string(kDType), "; convert it");
    }
    return match_tensor<Typed>(given, name(at), named);
  }

  // Holds each mutated argument against every other input, a pair of mutated ones only once.
  template <class Values>
  DLX_INLINE void check_overlaps(const Values& values) {
    detail::for_each_input<Kernel, Kind::kInOut>(frame_, [&](auto mutated) DLX_INLINE_LAMBDA {
      constexpr size_t kMutated = decltype(mutated)::value;
      const Addresses written = byte_range(std::get<kMutated>(values));
      this->for_each_input([&](auto other) DLX_INLINE_LAMBDA {
        constexpr size_t kOther = decltype(other)::value;
        if constexpr (First::kParameters[kOther].kind == Kind::kIn || kOther > kMutated) {
          if (DLX_UNLIKELY(written.meet(byte_range(std::get<kOther>(values))))) {
            check_overlap(this->template argument<kMutated>(), this->name(kMutated),
                          this->template argument<kOther>(), this->name(kOther));
          }
        }
      });
    });
  }

  // Holds each output that the caller gave against all other tensors.
  template <class Values>
  DLX_INLINE void check_outputs_apart(const Values& values) {
    for_each_tensor([&](auto at, const View& view) DLX_INLINE_LAMBDA {
      constexpr size_t kAt = decltype(at)::value;
      if constexpr (First::kParameters[kAt].is_output()) {
        const Addresses written = byte_range(std::get<kAt>(values));
        this->for_each_tensor([&](auto other, const View& other_view) DLX_INLINE_LAMBDA {
          constexpr size_t kOther = decltype(other)::value;
          if (kOther != kAt && DLX_UNLIKELY(written.meet(byte_range(std::get<kOther>(values))))) {
            check_apart(view, this->name(kAt), other_view, this->name(kOther));
          }
        });
      }
    });
  }

  template <class Typed>
  Typed allocate(Owner& owner, const NamedSizes& named, DLDevice device, const char* name) const {
    constexpr const TypedParameter& kParameter = Described<Typed>::kValue;
    int64_t shape[kMaxRank + Typed::kRank];
    int64_t sizes[Typed::kRank + 1];
    int64_t strides[Typed::kRank + 1];
    int64_t* end = shape;
    for_each_index<Typed::kRank>([&](auto at) DLX_INLINE_LAMBDA {
      constexpr const ShapeAxis& kAxis = Described<Typed>::kAxes[at];
      if constexpr (kAxis.root.kind == ShapeTerm::Kind::kGroup) {
        for (const int64_t size : named.group(kAxis)) *end++ = size;
        sizes[at] = product_of(named.group(kAxis));
      } else {
        sizes[at] = named.size_of(kAxis, {name, static_cast<int32_t>(end - shape)});
        *end++ = sizes[at];
      }
    });
    const uintptr_t address =
        frame_.allocate(owner, Extents(shape, end - shape), kParameter.dtype, device);
    fill_row_major(sizes, Typed::kRank, strides);
    return {reinterpret_cast<typename Typed::Element*>(address), sizes, strides};
  }

  template <class Returned, class... Types, size_t... kAt>
  DLX_INLINE Result run_variant(Returned (*function)(Types...), DLDevice device,
                                std::index_sequence<kAt...> /*all*/) {
    NamedSizes named;
    // Braces evaluate from left to right, so a mismatch blames the later of two arguments.
    std::tuple<decltype(match<Types, kAt>(named))...> values{match<Types, kAt>(named)...};
    if constexpr (First::count_formulas(&TypedParameter::has_name) != 0) named.solve();
    check_overlaps(values);
    check_outputs_apart(values);
    frame_.accept();
    std::array<Owner, Kernel::kOutputs> outputs;
    std::array<Owner, Kernel::kAllocated - Kernel::kOutputs> scratch;
    for_each_index<sizeof...(Types)>([&](auto at) DLX_INLINE_LAMBDA {
      [[maybe_unused]] auto& value = std::get<at>(values);
      using Value = std::decay_t<decltype(value)>;
      [[maybe_unused]] constexpr size_t kOutput =
          First::count(&TypedParameter::is_output, std::min<size_t>(at, Kernel::kNamed));
      if constexpr (Described<Value>::kValue.is_output()) {
        if (this->template output<at>() != nullptr) return;
        value = this->template allocate<Value>(outputs[kOutput], named, device, this->name(at));
      } else if constexpr (Described<Value>::kValue.is_allocated()) {
        constexpr size_t kScratch = First::count(&TypedParameter::is_allocated, at) - kOutput;
        value = this->template allocate<Value>(scratch[kScratch], named, device, this->name(at));
      } else if constexpr (!Described<Value>::kValue.has_name()) {
        value.device = device;
        value.stream = frame_.stream(device);
      }
    });
    const auto kernel = [&]() DLX_INLINE_LAMBDA -> Returned {
      return function(static_cast<Types&&>(std::get<kAt>(values))...);
    };
    if constexpr (Kernel::kOutputs == 0) {
      return frame_.invoke(kernel);
    } else {
      frame_.invoke(kernel);
      return frame_.deliver(outputs);
    }
  }

  const Kernel& kernel_;
  Frame& frame_;
};

}  // namespace detail
DLX_END_NAMESPACE
