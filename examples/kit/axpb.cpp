// y = a*x + b for the arrays of any framework. Links to none of them.
#include <dlx/python.h>

#include <utility>

namespace {

namespace py = dlx::python;

PyObject* axpb(PyObject* /*module*/, PyObject* args) {
  float a = 0;
  float b = 0;
  PyObject* array = nullptr;
  if (PyArg_ParseTuple(args, "fOf", &a, &array, &b) == 0) return nullptr;
  return py::guard([&] {
    constexpr auto kFloats = dlx::Requirements().dtype<float>().device(kDLCPU).contiguous();
    const py::Call call{array};
    const py::Borrow x = call.borrow(array, kFloats);
    dlx::Tensor y = call.allocate(x.shape(), x.dtype(), dlx::kCpu);
    const auto* in = x.data<const float>();
    auto* out = y.view().data<float>();
    for (int64_t at = 0, count = x.element_count(); at < count; ++at) out[at] = a * in[at] + b;
    return call.result(std::move(y));
  });
}

PyMethodDef methods[] = {{"axpb", axpb, METH_VARARGS, "axpb(a, x, b) -> a*x + b"}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "axpb", nullptr, 0, methods, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit_axpb() { return PyModuleDef_Init(&definition); }
