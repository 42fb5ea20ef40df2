#include "boxed.h"

#include <exception>
#include <utility>

#include "../../table/torch/thread_end.h"
#include "scopes.h"

namespace torch_dlpack_ext::op {
namespace {

PyObject* idle_overload = nullptr;  // never freed
thread_local std::exception_ptr parked_error;

void idle_kernel(const c10::OperatorHandle& /*handle*/, torch::jit::Stack* stack) {
  stack->clear();
  if (parked_error) std::rethrow_exception(std::exchange(parked_error, nullptr));
}

// Torch and other libraries register with pybind11 how their exceptions become Python's. Throwing
// the error again inside one of torch's own calls applies all those rules.
[[noreturn]] DLX_COLD void raise_as_torch_would(std::exception_ptr error) {
  if (PyErr_Occurred() != nullptr) {
    try {
      std::rethrow_exception(error);
    } catch (const c10::Error&) {
      PyErr_Clear();
    } catch (...) {
      throw py::PythonError();  // torch's python_error, which leaves Python's exception pending
    }
  }
  // Scoped, since the call below may fail before its kernel, as at Python's recursion limit.
  const Assigned parked(parked_error, std::move(error));
  const at::ThreadLocalStateGuard unseen(state_of_a_new_thread());
  py::checked(PyObject_CallNoArgs(idle_overload));
  // Only where someone's __call__ has swallowed the call.
  dlx::fail(dlx::ErrorKind::kRuntime,
            "an operator failed, and its error was lost; undo accelerate");
}

template <class Items>
DLX_NOINLINE bool push_as_torch_would(PyObject* value, const c10::TypePtr& type, Items& items,
                                      std::optional<int32_t> length = std::nullopt) {
  try {
    items.push_back(torch::jit::toIValue({value}, type, length));
    return true;
  } catch (const std::exception&) {
    PyErr_Clear();
    return false;
  }
}

py::Ref results_of(torch::jit::Stack& stack) {
  if (stack.size() < 2) return stack.empty() ? py::Ref::share(Py_None) : unbox(std::move(stack[0]));
  py::Ref results = py::checked(PyTuple_New(static_cast<Py_ssize_t>(stack.size())));
  for (size_t at = 0; at < stack.size(); ++at) {
    PyTuple_SET_ITEM(results.get(), at, unbox(std::move(stack[at])).release());
  }
  return results;
}

}  // namespace

template <class Items>
DLX_INLINE bool BoxedCall::push_item(const ValueType& type, PyObject* value, Items& items) {
  using Kind = ValueType::Kind;
  const auto keep = [&](auto&& converted) DLX_INLINE_LAMBDA {
    items.emplace_back(std::forward<decltype(converted)>(converted));
    return true;
  };
  int64_t number = 0;
  bool is_plain = false;
  switch (type.kind) {
    case Kind::kTensor:
      if (!has_type(value, THPVariableClass) && !has_type(value, TorchNames::parameter_type)) {
        if (!is_tensor(value)) {
          is_plain = route_.takes_numbers_as_tensors && !type.is_list &&
                     (PyFloat_CheckExact(value) || PyBool_Check(value) || read_int(value, number) ||
                      PyComplex_CheckExact(value));
          break;
        }
        if (overrides_functions(value)) {
          reason_ = "subclass";
          return false;
        }
      }
      return !compat::has_names(*unwrap(value).unsafeGetTensorImpl(), 0) && keep(unwrap(value));
    case Kind::kInt:
      return read_int(value, number) && keep(number);
    case Kind::kFloat:
      if (PyFloat_CheckExact(value)) return keep(PyFloat_AS_DOUBLE(value));
      return read_int(value, number) && keep(static_cast<double>(number));
    case Kind::kBool:
      return PyBool_Check(value) && keep(value == Py_True);
    case Kind::kScalar:
      if (PyFloat_CheckExact(value)) return keep(PyFloat_AS_DOUBLE(value));
      if (read_int(value, number)) return keep(number);
      is_plain = PyBool_Check(value) || PyComplex_CheckExact(value);
      break;
    case Kind::kString:
      is_plain = PyUnicode_CheckExact(value);
      break;
    case Kind::kExact:
      is_plain = has_type(value, type.exact) ||
                 (type.item->kind() == c10::TypeKind::DeviceObjType && PyUnicode_CheckExact(value));
      break;
    default:
      break;
  }
  return is_plain && push_as_torch_would(value, type.item, items);
}

bool BoxedCall::push_list(const ValueType& type, PyObject* value) {
  const bool is_list = PyList_CheckExact(value);
  if (!is_list && !PyTuple_CheckExact(value) && !has_type(value, TorchNames::size_type)) {
    return false;
  }
  if (type.kind == ValueType::Kind::kOther || type.kind == ValueType::Kind::kOpaque) return false;
  // A copy, since another thread or a subclass's __getattr__ may change the caller's list.
  const py::Ref tuple = is_list ? py::checked(PyList_AsTuple(value)) : py::Ref::share(value);
  c10::impl::GenericList items(type.boxed_item);
  items.reserve(PyTuple_GET_SIZE(tuple.get()));
  for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(tuple.get()); ++at) {
    PyObject* item = PyTuple_GET_ITEM(tuple.get(), at);
    if (item == Py_None && type.has_optional_items) {
      items.push_back(c10::IValue());
    } else if (!push_item(type, item, items)) {
      return false;
    }
  }
  stack_.emplace_back(std::move(items));
  return true;
}

DLX_INLINE bool BoxedCall::push(const Parameter& parameter, const c10::Argument& argument,
                                PyObject* value) {
  const ValueType& type = parameter.type;
  if (value == Py_None) {
    if (type.is_optional) stack_.emplace_back();
    return type.is_optional;
  }
  if (!type.is_list) return push_item(type, value, stack_);
  if (argument.N() && (PyLong_CheckExact(value) || PyFloat_CheckExact(value))) {
    return push_as_torch_would(value, type.whole, stack_, argument.N());  // one for an int[2]
  }
  return push_list(type, value);
}

Decision BoxedCall::decide(const Given& given) {
  if (DLX_UNLIKELY(!route_.is_alive->load(std::memory_order_relaxed))) {
    return {RouteKind::kRegistered, Decision::kStale};
  }
  // A Python kernel that has come since may get the direct route.
  if (DLX_UNLIKELY(!route_.cpu.watched.has_same_backend() ||
                   !route_.cuda.watched.has_same_backend()))
    return {RouteKind::kRegistered, Decision::kStale};
  const std::vector<Parameter>& parameters = route_.signature.parameters;
  const std::vector<c10::Argument>& arguments = route_.schema.arguments();
  PyObject* values[kMostParameters];
  if (!route_.signature.place(given, values)) return {RouteKind::kRegistered, Decision::kUnbound};
  if (DLX_UNLIKELY(at::impl::torch_function_mode_enabled()))
    return {RouteKind::kRegistered, "function mode"};
  if (DLX_UNLIKELY(compat::skips_torch_function(0))) return {RouteKind::kRegistered, "redispatch"};
  if (DLX_UNLIKELY(nested_.is_deep())) return {RouteKind::kRegistered, "depth"};
  stack_.reserve(parameters.size());
  for (size_t at = 0; at < parameters.size(); ++at) {
    if (values[at] == nullptr) {
      stack_.push_back(*arguments[at].default_value());  // NOLINT(*-optional-access): see place()
    } else if (DLX_UNLIKELY(!push(parameters[at], arguments[at], values[at]))) {
      return {RouteKind::kRegistered, reason_, static_cast<int>(at)};
    }
  }
  return {RouteKind::kBoxed};
}

py::Ref BoxedCall::run() {
  // From torch 2.10, dropping a tensor's second reference takes the GIL. So ours go once we have
  // it.
  c10::SmallVector<at::Tensor, 8> held;
  for (const c10::IValue& each : stack_) {
    if (HeldTensor::kNeedsGil && each.isTensor()) held.push_back(each.toTensor());
  }
  PyThreadState* const thread = PyEval_SaveThread();
  std::exception_ptr error = error_of([&] { route_.handle.callBoxed(stack_); });
  error_of([&] { PyEval_RestoreThread(thread); });
  if (DLX_UNLIKELY(error != nullptr)) raise_as_torch_would(std::move(error));
  try {
    return results_of(stack_);
  } catch (const py::PythonError&) {
    throw;
  } catch (const std::exception&) {
    raise_as_torch_would(std::current_exception());
  }
}

void set_idle_operator(const c10::OperatorHandle& handle, PyObject* overload) {
  idle_overload = Py_NewRef(overload);
  // Never removed, since a call may fail while the process ends.
  [[maybe_unused]] static const auto* const registration =
      new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
          handle.operator_name(), c10::DispatchKey::CompositeExplicitAutograd,
          c10::KernelFunction::makeFromBoxedFunction<idle_kernel>(), std::nullopt, nullptr,
          "registered by torch_dlpack_ext"));
}

}  // namespace torch_dlpack_ext::op
