// Python as the caller of a typed kernel: it fetches the tensors, allocates, and returns results.
#pragma once

#include "../python/object.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <tuple>
#include <type_traits>
#include <utility>

#include "../python/call.h"
#include "../typed/typed_call.h"
#include "typed_argument.h"

DLX_BEGIN_NAMESPACE
namespace python::detail {

struct NoGuard {};

// The Frame of a TypedCall. `Passed` is a tuple of references to the caller's arguments. A tensor
// is there as a struct with an `object`, which is NULL for None. `Guard` lives while the kernel
// itself runs, and may release the GIL unless it is NoGuard.
template <class Kernel, class Guard, class Passed>
class TypedFrame {
  using First = typename Kernel::First;

 public:
  using Owner = Tensor;
  using Outputs = Ref;

  // `accepted` is set once the arguments have passed all checks.
  DLX_INLINE TypedFrame(const Passed& passed, bool& accepted)
      : passed_(passed),
        accepted_(accepted),
        call_(make_call(std::make_index_sequence<Kernel::kInputs>())) {}

  DLX_INLINE void fetch(const Kernel& kernel) {
    for_each_input<Kernel>(*this, [&](auto at) DLX_INLINE_LAMBDA {
      if (DLX_UNLIKELY(this->template value<at>().object == Py_None)) {
        fail(ErrorKind::kType, kernel.names[at], " is None, but is not optional; pass a value");
      }
    });
    // A borrow is safe only until another thread runs, as one may under a guard or while any other
    // argument is fetched through Python. Mutated arguments come first, because writing may move a
    // copy-on-write tensor that is also an input.
    if (!std::is_same_v<Guard, NoGuard> ||
        DLX_UNLIKELY(!borrow<Kind::kInOut>(kernel) || !borrow<Kind::kIn>(kernel))) {
      hold<Kind::kInOut>(kernel);
      hold<Kind::kIn>(kernel);
    }
  }

  template <size_t kAt>
  DLX_INLINE auto& value() const noexcept {
    return std::get<First::count(&TypedParameter::is_passed, kAt)>(passed_);
  }
  template <size_t kAt>
  DLX_INLINE bool has() const noexcept {
    return value<kAt>().object != nullptr;
  }
  template <size_t kAt>
  DLX_INLINE Argument& tensor() noexcept {
    constexpr size_t kInput = First::count(&TypedParameter::is_input, kAt);
    return arguments_[kInput];
  }
  template <size_t>
  DLX_INLINE static const View* output() noexcept {
    return nullptr;
  }

  DLX_INLINE void accept() noexcept { accepted_ = true; }
  DLX_INLINE void* stream(DLDevice device) const { return call_.stream(device); }

  DLX_INLINE uintptr_t allocate(Tensor& owner, const Extents& shape, DLDataType dtype,
                                DLDevice device) const {
    owner = call_.allocate(shape, dtype, device);
    return owner.view().address();
  }

  template <class Function>
  DLX_INLINE decltype(auto) invoke(const Function& kernel) {
    for_each_input<Kernel, Kind::kInOut>(*this, [&](auto at) DLX_INLINE_LAMBDA {
      this->template tensor<at>().note_write(this->template value<at>().object);
    });
    [[maybe_unused]] const Guard guard{};
    return kernel();
  }

  DLX_INLINE Ref deliver(std::array<Tensor, Kernel::kOutputs>& outputs) const {
    if constexpr (Kernel::kOutputs == 1) {
      return call_.result(std::move(outputs[0]));
    } else {
      Ref results = checked(PyTuple_New(Kernel::kOutputs));
      for (size_t at = 0; at < Kernel::kOutputs; ++at) {
        PyTuple_SetItem(results.get(), static_cast<Py_ssize_t>(at),
                        call_.result(std::move(outputs[at])).release());
      }
      return results;
    }
  }

 private:
  template <size_t... kInput>
  DLX_INLINE Call make_call(std::index_sequence<kInput...> /*all*/) const {
    return Call{value<First::find(&TypedParameter::is_input, kInput)>().object...};
  }

  // False where one of them cannot be borrowed.
  template <Kind kKind>
  DLX_INLINE bool borrow(const Kernel& kernel) {
    bool borrowed = true;
    for_each_input<Kernel, kKind>(*this, [&](auto at) DLX_INLINE_LAMBDA {
      borrowed =
          borrowed && this->template tensor<at>().template borrow<kKind == Kind::kInOut>(
                          call_, this->template value<at>().object, kernel.names[at].c_str());
    });
    return borrowed;
  }

  template <Kind kKind>
  DLX_INLINE void hold(const Kernel& kernel) {
    for_each_input<Kernel, kKind>(*this, [&](auto at) DLX_INLINE_LAMBDA {
      this->template tensor<at>().hold(call_, this->template value<at>().object,
                                       kernel.names[at].c_str(), kKind == Kind::kInOut);
    });
  }

  const Passed& passed_;
  bool& accepted_;
  Call call_;
  Argument arguments_[Kernel::kInputs];
};

}  // namespace python::detail
DLX_END_NAMESPACE
