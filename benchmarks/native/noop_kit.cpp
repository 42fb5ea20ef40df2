// Kernels that borrow their tensors through the kit and do nothing.
#include <dlx/python.h>

namespace {

PyObject* noop(PyObject* /*self*/, PyObject* const* args, Py_ssize_t count) {
  return dlx::python::guard([&] {
    if (count == 0) dlx::fail(dlx::ErrorKind::kType, "noop() takes one or more tensors");
    const dlx::python::Call call{args[0]};
    for (Py_ssize_t at = 0; at < count; ++at) call.borrow(args[at]);
    return dlx::python::Ref::share(Py_None);
  });
}

PyMethodDef methods[] = {{"noop", dlx::python::as_method(noop), METH_FASTCALL, nullptr}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "noop_kit", nullptr, 0, methods, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit_noop_kit() { return PyModuleDef_Init(&definition); }
