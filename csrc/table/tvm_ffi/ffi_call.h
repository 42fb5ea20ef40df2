// One call of a tvm-ffi function with no Python in between, for bare calls and for operators.
//
// tvm-ffi's own call is the specification. What it would convert in another way is not taken.
#pragma once

#include "../torch/internals.h"

#include <c10/util/SmallVector.h>

#include <cstddef>
#include <cstdint>

#include "../torch/current_stream.h"
#include "../torch/torch_table.h"
#include "ffi_tensor.h"
#include "tvm_ffi_python.h"

namespace torch_dlpack_ext {

struct FfiOutcome {
  int code;
  ffi::Any result;  // owned, if the code is 0
  bool has_table;   // whether an argument has brought ours, which then gets the returned tensors
};

// All of these need the GIL. This one gives what tvm-ffi's own call would, or throws its error.
dlx::python::Ref to_python(const FfiOutcome& outcome);

// The same for an operator, which gets an array as a list. `convert` takes what is still no value
// of torch's.
dlx::python::Ref to_torch_value(const FfiOutcome& outcome, PyObject* convert);

// The items of a tvm_ffi.Array as a list. Empty for any other value.
dlx::python::Ref items_of_ffi_array(PyObject* value);

// A function of tvm-ffi's ABI, which ends as the call did that to_python() is converting.
int relay_outcome(void* self, const ffi::Any* args, int32_t count, ffi::Any* result) noexcept;

// tvm-ffi ends a C++ traceback at a function whose name starts like this one's.
extern "C" DLX_NOINLINE void slot_tp_call_of_kernel(ffi::Function* function, const ffi::Any* args,
                                                    size_t count, bool releases_gil,
                                                    FfiOutcome* outcome) noexcept;

class FfiCall {
 public:
  // Whether tvm-ffi passes the value in a way that we know. It has no effect, and is quick.
  DLX_INLINE static bool is_known(PyObject* value, int depth = 0) {
    PyTypeObject* type = Py_TYPE(value);
    if (value == Py_None || type == &PyLong_Type || type == &PyFloat_Type || type == &PyBool_Type)
      return true;
    const Kind kind = TvmFfi::kind_of(type);
    if (DLX_UNLIKELY(kind == Kind::kTuple || type == &PyList_Type))
      return has_known_items(value, depth);
    return kind != Kind::kOther || type == &PyUnicode_Type;
  }

  FfiCall() = default;
  FfiCall(const FfiCall&) = delete;
  FfiCall& operator=(const FfiCall&) = delete;
  DLX_INLINE ~FfiCall() { release(); }

  // False, with nothing run, where a value needs tvm-ffi. Throws what a tensor's export would.
  template <class AccessOf>
  DLX_INLINE bool pack(PyObject* const* values, size_t count, const AccessOf& access_of) {
    return pack_all(values, count, access_of, arguments_, 0);
  }

  // Gives the kernel torch's stream and allocator as tvm-ffi does, and then lets the arguments go.
  DLX_INLINE FfiOutcome run(ffi::Function* function, bool releases_gil) {
    const ffi::Library& library = TvmFfi::library;
    FfiOutcome outcome{0, {}, has_table_};
    void* previous_stream = stream_;
    if (gpu_.device_type != kDLCPU) {
      outcome.code =
          library.set_stream(gpu_.device_type, gpu_.device_id, stream_, &previous_stream);
      if (DLX_UNLIKELY(outcome.code != 0)) return outcome;
    }
    const ffi::Allocator allocator = published_table->managed_tensor_allocator;
    ffi::Allocator previous_allocator = allocator;
    if (has_table_) library.set_allocator(allocator, 0, &previous_allocator);
    slot_tp_call_of_kernel(function, arguments_.data(), arguments_.size(), releases_gil, &outcome);
    if (previous_allocator != allocator) library.set_allocator(previous_allocator, 0, nullptr);
    if (previous_stream != stream_)
      library.set_stream(gpu_.device_type, gpu_.device_id, previous_stream, nullptr);
    release();
    return outcome;
  }

 private:
  using Kind = TvmFfi::Kind;
  static constexpr int kMostNested = 16;

  DLX_NOINLINE static bool has_known_items(PyObject* sequence, int depth);
  DLX_NOINLINE bool pack_other(PyObject* value, Access access, ffi::Any& out, int depth);
  bool pack_object(PyObject* wrapper, bool is_container, ffi::Any& out);

  template <class AccessOf>
  DLX_INLINE bool pack_all(PyObject* const* values, size_t count, const AccessOf& access_of,
                           c10::SmallVectorImpl<ffi::Any>& packed, int depth) {
    packed.resize_for_overwrite(count);
    ffi::Any* out = packed.data();
    for (size_t at = 0; at < count; ++at, ++out) {
      PyObject* value = values[at];
      const PyTypeObject* type = Py_TYPE(value);
      *out = {};
      int overflow = 0;
      if (value == Py_None) continue;
      if (type == &PyFloat_Type) {
        out->type = ffi::kFloat;
        out->real = PyFloat_AS_DOUBLE(value);
      } else if (type == &PyBool_Type) {
        *out = {ffi::kBool, 0, {value == Py_True ? 1 : 0}};
      } else if (PyLong_Check(value)) {
        *out = {ffi::kInt, 0, {PyLong_AsLongLongAndOverflow(value, &overflow)}};
        if (DLX_UNLIKELY(overflow != 0)) return false;
      } else if (DLX_UNLIKELY(!is_tensor(value))) {
        if (!pack_other(value, access_of(at), *out, depth)) return false;
      } else {
        FfiTensor& tensor = FfiTensor::create(value, access_of(at));
        owned_.push_back(out->object = tensor.object());
        out->type = ffi::kTensor;
        note_device(tensor.device());
      }
    }
    return true;
  }

  // The first GPU among the arguments gets its stream.
  DLX_INLINE void note_device(DLDevice device) {
    has_table_ = true;
    if (DLX_UNLIKELY(device.device_type != kDLCPU && gpu_.device_type == kDLCPU)) {
      stream_ = current_stream(device);
      gpu_ = device;
    }
  }

  // An array goes before its tensors, which can then be used again.
  DLX_INLINE void release() noexcept {
    for (auto *at = owned_.end(), *first = owned_.begin(); at != first;) {
      ffi::Object* object = *--at;
      if (DLX_UNLIKELY(object->type != ffi::kTensor || !FfiTensor::around(object)->recycle())) {
        TvmFfi::library.release(object);
      }
    }
    owned_.clear();
  }

  c10::SmallVector<ffi::Any, 56> arguments_;
  c10::SmallVector<ffi::Object*, 32> owned_;
  DLDevice gpu_ = dlx::kCpu;
  void* stream_ = nullptr;
  bool has_table_ = false;
};

}  // namespace torch_dlpack_ext
