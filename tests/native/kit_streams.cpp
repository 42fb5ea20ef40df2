// The kit's handling of devices and streams, for Python tests.
#include <dlx/python.h>

namespace {

namespace py = dlx::python;

// take(array, stream or None for no_sync) -> capsule
PyObject* take(PyObject* /*module*/, PyObject* const* args, Py_ssize_t /*count*/) {
  return py::guard([&] {
    const py::Stream stream =
        args[1] == Py_None ? py::Stream::no_sync() : py::Stream::native(PyLong_AsVoidPtr(args[1]));
    return py::to_capsule(py::take(args[0], {}, stream));
  });
}

// stream_of_call(first, second) -> the stream on which both are ready
PyObject* stream_of_call(PyObject* /*module*/, PyObject* const* args, Py_ssize_t /*count*/) {
  return py::guard([&] {
    const py::Call call{args[0], args[1]};
    const py::Borrow first = call.borrow(args[0]);
    const py::Borrow second = call.borrow(args[1]);
    return py::checked(PyLong_FromVoidPtr(call.stream(first.device())));
  });
}

PyObject* empty_like(PyObject* /*module*/, PyObject* array) {
  return py::guard([&] {
    const py::Call call{array};
    const py::Borrow like = call.borrow(array);
    return call.result(call.allocate(like.shape(), like.dtype(), like.device()));
  });
}

PyMethodDef methods[] = {{"take", py::as_method(take), METH_FASTCALL, nullptr},
                         {"stream_of_call", py::as_method(stream_of_call), METH_FASTCALL, nullptr},
                         {"empty_like", empty_like, METH_O, nullptr},
                         {}};
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "kit_streams", nullptr, 0, methods, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit_kit_streams() { return PyModuleDef_Init(&definition); }
