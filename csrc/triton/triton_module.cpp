#include "triton_module.h"

#include <structmember.h>

#include <cstddef>
#include <cstring>

#include "autotune.h"
#include "launch.h"

namespace torch_dlpack_ext::triton {
namespace {

using binding::MethodCall;
using binding::NativeMethod;

py::Ref leave_to(PyObject* method, const MethodCall& call) {
  return calling(
      [&] { return PyObject_Vectorcall(method, call.args, call.flagged_count, call.keywords); });
}

py::Ref leave_to_triton(const MethodCall& call) { return leave_to(call.method.original, call); }

// Whatever goes wrong before anything has run, Triton's own launch finds the words for it.
template <class Result, class Body>
Result unless_it_fails(Result otherwise, const Body& body) {
  try {
    return body();
  } catch (const py::PythonError& error) {
    if (!error.matches(PyExc_Exception)) throw;
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
  }
  return otherwise;
}

Launch launch_of(const MethodCall& call) {
  return {call.args[0], {call.args + 1, call.args + call.count()}, call.keywords, nullptr};
}

const char* prepare(Launch& launch) {
  return unless_it_fails("Triton will refuse it", [&] { return launch.prepare(); });
}

py::Ref run_function(const MethodCall& call) {
  if (call.count() == 0) return leave_to_triton(call);
  Launch launch = launch_of(call);
  if (prepare(launch) != nullptr) return leave_to_triton(call);
  if (py::Ref kernel = launch.run()) return kernel;
  py::Ref kernel = leave_to_triton(call);
  launch.remember(kernel.get());
  return kernel;
}

py::Ref find_obstacle(const MethodCall& call) {
  Launch launch = launch_of(call);
  return py::checked(Py_BuildValue("z", prepare(launch)));
}

py::Ref run_tuner(const MethodCall& call) {
  // Guard "mode around a tuner"
  if (call.count() == 0 || is_watched()) return leave_to_triton(call);
  PyObject* tuner = call.args[0];
  const py::Ref inner = attribute(tuner, NAME("fn"));
  RunCall run(inner.get(), call.args + 1, call.count() - 1, call.keywords);
  const py::Ref keywords = unless_it_fails(py::Ref(), [&] { return configure(tuner, run); });
  return keywords ? run.run() : leave_to_triton(call);
}

// What `kernel[grid]` gives. Dynamo traces the Python function under its `__call__`.
struct WithGrid {
  static WithGrid& of(PyObject* self) { return *reinterpret_cast<WithGrid*>(self); }

  static PyObject* call(PyObject* self, PyObject* const* args, size_t count, PyObject* keywords) {
    return py::guard([&] {
      PyObject* const kernel = of(self).kernel;
      const size_t positional = PyVectorcall_NARGS(count);
      PyObject* method = nullptr;
      if (has_our_run(kernel)) {
        Launch launch(kernel, {args, positional}, keywords, of(self).grid);
        if (prepare(launch) != nullptr) {
          method = reinterpret_cast<NativeMethod*>(our_run)->original;
        } else if (py::Ref launched = launch.run()) {
          return launched;
        }
      }
      RunCall run(kernel, args, positional, keywords);
      if (!op::is_frame_evaluation_hooked() && run.add(NAME("grid"), of(self).grid) &&
          run.add(NAME("warmup"), Py_False)) {
        return run.run(method);
      }
      const py::Ref in_python = attribute(self, NAME("__call__"));
      return calling([&] { return PyObject_Vectorcall(in_python.get(), args, count, keywords); });
    });
  }

  static bool has_our_run(PyObject* kernel) {
    // Guard "replaced run of the class"
    if (_PyType_Lookup(Py_TYPE(kernel), NAME("run")) != our_run) return false;
    const py::Ref fields = py::checked(PyObject_GenericGetDict(kernel, nullptr));
    // Guard "own run"
    if (find(fields.get(), NAME("run")) != nullptr) return false;
    return true;
  }

  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(of(self).kernel);
    Py_VISIT(of(self).grid);
    return 0;
  }

  static void destroy(PyObject* self) {
    PyObject_GC_UnTrack(self);
    if (of(self).weak_references != nullptr) PyObject_ClearWeakRefs(self);
    Py_DECREF(of(self).kernel);
    Py_DECREF(of(self).grid);
    PyTypeObject* own_type = Py_TYPE(self);
    PyObject_GC_Del(self);
    Py_DECREF(own_type);
  }

  static inline PyTypeObject* type = nullptr;
  static inline PyObject* our_run = nullptr;  // of JITFunction; never freed
  PyObject base;
  vectorcallfunc vectorcall;
  PyObject *kernel, *grid, *weak_references;
};

py::Ref with_grid(const MethodCall& call) {
  // Ours hides that of the base class, which a program may replace.
  const py::Ref theirs = attribute(known.base, NAME("__getitem__"));
  if (call.count() != 2 || call.keywords != nullptr || theirs.get() != call.method.original ||
      op::is_frame_evaluation_hooked()) {
    return leave_to(theirs.get(), call);
  }
  py::Ref self = py::checked(PyType_GenericAlloc(WithGrid::type, 0));
  WithGrid::of(self.get()).vectorcall = WithGrid::call;
  WithGrid::of(self.get()).kernel = Py_NewRef(call.args[0]);
  WithGrid::of(self.get()).grid = Py_NewRef(call.args[1]);
  return self;
}

void make_type_with_grid(PyObject* in_python) {
  static PyMemberDef members[] = {
      {"kernel", T_OBJECT_EX, offsetof(WithGrid, kernel), READONLY, nullptr},
      {"grid", T_OBJECT_EX, offsetof(WithGrid, grid), READONLY, nullptr},
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(WithGrid, vectorcall), READONLY, nullptr},
      {"__weaklistoffset__", T_PYSSIZET, offsetof(WithGrid, weak_references), READONLY, nullptr},
      {}};
  PyType_Slot slots[] = {{Py_tp_members, members},
                         {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_traverse, reinterpret_cast<void*>(WithGrid::traverse)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(WithGrid::destroy)},
                         {}};
  const unsigned flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                         Py_TPFLAGS_DISALLOW_INSTANTIATION;
  PyType_Spec spec{"torch_dlpack_ext.KernelWithGrid", sizeof(WithGrid), 0, flags, slots};
  WithGrid::type = reinterpret_cast<PyTypeObject*>(py::checked(PyType_FromSpec(&spec)).release());
  // Not as attributes, since `__call__` would replace the slot too.
  if (PyDict_Update(WithGrid::type->tp_dict, in_python) != 0) throw py::PythonError();
  PyType_Modified(WithGrid::type);
}

}  // namespace
}  // namespace torch_dlpack_ext::triton

PyObject* torch_dlpack_ext::binding::triton_module(PyObject* /*self*/, PyObject* args) {
  using namespace triton;
  PyObject *classes = nullptr, *in_python = nullptr;
  PyObject *index = nullptr, *run = nullptr, *tune = nullptr;
  if (PyArg_ParseTuple(args, "O!OOOO", &PyTuple_Type, &classes, &in_python, &index, &run, &tune) ==
      0) {
    return nullptr;
  }
  return dlx::python::guard([&] {
    TORCH_CHECK(items(classes).size() * sizeof(void*) == sizeof(known));
    std::memcpy(&known, items(Py_NewRef(classes)).data(), sizeof(known));
    make_type_with_grid(in_python);
    const auto method = [](vectorcallfunc body, PyObject* original) {
      return NativeMethod::create(NativeMethod::Kind::kMethod, body, original, {});
    };
    WithGrid::our_run = method(guarded<run_function>, run).release();
    return tuple_of({method(guarded<with_grid>, index).get(), WithGrid::our_run,
                     method(guarded<run_tuner>, tune).get(),
                     method(guarded<find_obstacle>, run).get()});
  });
}
