// Binds typed kernels with nanobind. See typed.h for their parameters.
#pragma once

#include <nanobind/nanobind.h>

#if NB_VERSION_MAJOR * 100 + NB_VERSION_MINOR < 301
// A missing file stops the compiler, where an error directive would be followed by pages of others.
#include "dlx needs nanobind 3.1 or later; run pip install --upgrade nanobind"
#endif

#include <nanobind/stl/optional.h>

#include <cmath>
#include <cstddef>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "nanobind/typed_frame.h"
#include "python.h"
#include "typed.h"
#include "typed/typed_declaration.h"

DLX_BEGIN_NAMESPACE

using namespace nanobind::literals;

namespace detail {

namespace nb = nanobind;

// The Python object for the parameter at `kAt`; NULL for None.
template <class Kernel, size_t kAt>
struct TensorArgument {
  PyObject* object;
};

template <class Kernel>
struct Outputs {
  python::Ref object;
};

template <class Kernel, size_t kAt>
inline constexpr TensorText kSpelled = spell_tensor(Kernel::variants_of(kAt));

template <class Kernel, size_t kAt, size_t... kCharacter>
constexpr auto annotation(std::index_sequence<kCharacter...> /*all*/) {
  return nb::detail::const_name("typing.Annotated[typing.Any, \"") +
         nb::detail::descr<sizeof...(kCharacter)>(kSpelled<Kernel, kAt>.characters[kCharacter]...) +
         nb::detail::const_name("\"]");
}

template <class Kernel, size_t kAt>
constexpr auto annotation() {
  return annotation<Kernel, kAt>(std::make_index_sequence<kSpelled<Kernel, kAt>.size>());
}

template <class Kernel, size_t... kOutput>
constexpr auto outputs_annotation(std::index_sequence<kOutput...> /*all*/) {
  constexpr bool kAreSeveral = sizeof...(kOutput) > 1;
  return nb::detail::const_name<kAreSeveral>("tuple[", "") +
         nb::detail::concat(
             annotation<Kernel, Kernel::First::find(&TypedParameter::is_output, kOutput)>()...) +
         nb::detail::const_name<kAreSeveral>("]", "");
}

template <class Extra>
inline constexpr bool kIsName = nb::detail::arg_traits<Extra>::is_arg;

template <class Extra>
inline constexpr bool kIsGuard = false;
template <class... Guards>
inline constexpr bool kIsGuard<nb::call_guard<Guards...>> = true;

template <class... Extras>
struct GuardOf {
  using Type = python::detail::NoGuard;
};
template <class Extra, class... Others>
struct GuardOf<Extra, Others...> : GuardOf<Others...> {};
template <class... Guards, class... Others>
struct GuardOf<nb::call_guard<Guards...>, Others...> {
  using Type = typename nb::call_guard<Guards...>::type;
};

// A default as a schema writes it.
inline std::string spell_default(const char* name, nb::handle value) {
  if (nb::isinstance<nb::list>(value) || nb::isinstance<nb::tuple>(value)) {
    std::string items;
    for (const nb::handle item : value) items += ", " + spell_default(name, item);
    return "[" + items.erase(0, 2) + "]";
  }
  if (nb::isinstance<nb::str>(value)) {
    if (value.attr("isascii")().is(Py_True) && value.attr("isprintable")().is(Py_True)) {
      return json_string(nb::str(value).c_str());
    }
  } else if (value.is_none() || nb::isinstance<nb::int_>(value) ||
             (nb::isinstance<nb::float_>(value) && std::isfinite(nb::cast<double>(value)))) {
    return nb::repr(value).c_str();
  }
  fail(ErrorKind::kValue, "a schema cannot hold the default of ", name,
       "; make it None, or remove it");
}

// The kernel's declaration as a str, or a ValueError that says why it cannot be an operator.
template <class Kernel, class... Extras>
nb::object declare(const char* name, const Kernel& kernel, const Extras&... extras) {
  std::vector<std::string> entries;
  size_t named = 0;
  const auto read = [&]([[maybe_unused]] const auto& extra) {
    using Extra = std::decay_t<decltype(extra)>;
    if constexpr (std::is_same_v<Extra, nb::kw_only>) entries.emplace_back("*");
    if constexpr (kIsName<Extra>) entries.push_back(kernel.names[named++]);
    if constexpr (nb::detail::arg_traits<Extra>::has_default) {
      entries.back() += "=" + spell_default(entries.back().c_str(), extra.value);
    }
  };
  try {
    (read(extras), ...);
    return nb::str(Listing::of({declare_typed<Kernel>(name, entries)}).c_str());
  } catch (const Error& error) {
    return nb::handle(PyExc_ValueError)(error.what());
  }
}

// Where torch_dlpack_ext finds each function's declaration. A nanobind function takes no attribute
// and does not lead to its module, so all modules of a process share one dict.
inline nb::object declared_functions() {
  const nb::object names = nb::module_::import_("sys").attr("__dict__");
  return names.attr("setdefault")("_dlx_declarations", nb::dict());
}

template <class Kernel, class... Extras>
class Binding {
  using First = typename Kernel::First;
  using Result = std::conditional_t<Kernel::kOutputs == 0, typename First::Result, Outputs<Kernel>>;
  template <size_t kAt>
  using Passed = std::conditional_t<First::kParameters[kAt].is_input(), TensorArgument<Kernel, kAt>,
                                    typename First::template Type<kAt>>;

  static constexpr size_t count_names(size_t end) noexcept {
    constexpr bool kNames[] = {kIsName<Extras>..., false};
    size_t found = 0;
    for (size_t at = 0; at < end; ++at) found += kNames[at] ? 1 : 0;
    return found;
  }
  static_assert(count_names(sizeof...(Extras)) == Kernel::kNamed,
                "give a name, as in \"x\"_a, for each parameter but OnGpu and OnAnyDevice");

  // What nanobind gets of an extra, in a tuple: nothing of an output's name or of a guard.
  template <size_t kAt, class Extra>
  static auto hand_on(Kernel& kernel, const Extra& extra) {
    if constexpr (kIsName<Extra>) {
      constexpr const TypedParameter& kParameter = First::kParameters[count_names(kAt)];
      kernel.names[count_names(kAt)] = extra.name_ != nullptr ? extra.name_ : "an argument";
      if constexpr (kParameter.is_allocated()) {
        return std::tuple<>();
      } else {
        return std::tie(extra);
      }
    } else if constexpr (kIsGuard<Extra>) {
      return std::tuple<>();
    } else {
      return std::tie(extra);
    }
  }

  // Inside a catch block: throws it again for nanobind. Refused arguments try the next overload.
  [[noreturn]] DLX_COLD static void rethrow(const nb::weakref& scope, const std::string& name,
                                            bool accepted) {
    try {
      python::detail::Argument::rethrow_in_context(name + "(): ");
    } catch (const Error&) {
      python::raise_in_python();
    } catch (const python::PythonError& error) {
      error.restore();
    }
    nb::python_error error;
    if (!accepted && error.matches(PyExc_Exception)) {
      const nb::object function = nb::getattr(scope(), name.c_str(), nb::none());
      if (nb::len(nb::getattr(function, "__nb_signature__", nb::tuple())) > 1)
        throw nb::next_overload();
    }
    throw std::move(error);
  }

 public:
  template <size_t... kExtra, size_t... kPassed>
  static void define(nb::module_& scope, const char* name, Kernel kernel,
                     std::index_sequence<kExtra...> /*all*/,
                     std::index_sequence<kPassed...> /*all*/, const Extras&... extras) {
    const auto for_nanobind = std::tuple_cat(hand_on<kExtra>(kernel, extras)...);
    const nb::object declaration = declare(name, kernel, extras...);
    auto function =
        [kernel = std::move(kernel), name = std::string(name), scope = nb::weakref(scope)](
            Passed<First::find(&TypedParameter::is_passed, kPassed)>... arguments) -> Result {
      bool accepted = false;
      try {
        const auto passed = std::tie(arguments...);
        python::detail::TypedFrame<Kernel, typename GuardOf<Extras...>::Type, decltype(passed)>
            frame(passed, accepted);
        frame.fetch(kernel);
        if constexpr (Kernel::kOutputs == 0) {
          return TypedCall(kernel, frame).run();
        } else {
          return {TypedCall(kernel, frame).run()};
        }
      } catch (...) {
        rethrow(scope, name, accepted);
      }
    };
    std::apply([&](const auto&... kept) { scope.def(name, std::move(function), kept...); },
               for_nanobind);
    declared_functions()[scope.attr(name)] = declaration;
  }
};

}  // namespace detail

// Adds a function, a lambda without captures, or variants() to a module. The extras are nanobind's:
// a name for each parameter, Out and Scratch too, and then defaults, a docstring or
// nanobind::kw_only(). nanobind::call_guard<nanobind::gil_scoped_release>() runs the kernel itself
// without the GIL. Under any call_guard, the call holds its tensors' memory.
template <class Function, class... Extras>
void def(nanobind::module_& module, const char* name, Function function, const Extras&... extras) {
  auto kernel = detail::kernel_of(variants(function));
  using Kernel = decltype(kernel);
  detail::Binding<Kernel, Extras...>::define(
      module, name, std::move(kernel), std::index_sequence_for<Extras...>(),
      std::make_index_sequence<Kernel::kPassed>(), extras...);
}

DLX_END_NAMESPACE

namespace nanobind::detail {

// nanobind lets None through only where this is true, and the kit words the error itself. The
// signature then shows "| None" for every tensor, so an optional one says so in its annotation.
template <class Kernel, size_t kAt>
struct has_arg_defaults<dlx::detail::TensorArgument<Kernel, kAt>> : std::true_type {};

// It takes any object, so that the kit can say what is wrong with it.
template <class Kernel, size_t kAt>
struct type_caster<dlx::detail::TensorArgument<Kernel, kAt>> {
  using Argument = dlx::detail::TensorArgument<Kernel, kAt>;
  NB_TYPE_CASTER(Argument, (dlx::detail::annotation<Kernel, kAt>()))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    value.object =
        Kernel::First::kParameters[kAt].is_optional && source.is_none() ? nullptr : source.ptr();
    return true;
  }
};

template <class Kernel>
struct type_caster<dlx::detail::Outputs<Kernel>> {
  NB_TYPE_CASTER(dlx::detail::Outputs<Kernel>, dlx::detail::outputs_annotation<Kernel>(
                                                   std::make_index_sequence<Kernel::kOutputs>()))

  static handle from_cpp(Value&& outputs, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept {
    return outputs.object.release();
  }
};

template <char kName>
struct type_caster<dlx::Size<kName>> {
  NB_TYPE_CASTER(dlx::Size<kName>,
                 const_name("typing.Annotated[int, \"") + const_name(kName) + const_name("\"]"))

  bool from_python(handle source, uint32_t flags, cleanup_list* cleanup) noexcept {
    make_caster<int64_t> number;
    if (!number.from_python(source, flags, cleanup)) return false;
    value.value = number.value;
    return true;
  }
};

}  // namespace nanobind::detail
