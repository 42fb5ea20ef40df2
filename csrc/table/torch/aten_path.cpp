#include "aten_path.h"

#include <ATen/ops/empty_ops.h>
#include <ATen/ops/from_blob.h>

#include <dlx/core/tensor.h>

#include "devices.h"
#include "errors.h"

namespace torch_dlpack_ext::aten {

PlainDispatch::PlainDispatch()
    : guard_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
             c10::DispatchKeySet(c10::DispatchKeySet::FULL) -
                 c10::DispatchKeySet({c10::DispatchKey::Dense, c10::DispatchKey::BackendSelect})) {}

void locate(const at::Tensor& tensor, DLTensor& out) {
  const PlainDispatch plain;
  const dlx::Tensor exported = dlx::Tensor::adopt(at::toDLPack(tensor));
  const DLTensor located = exported.view().raw();
  // The stream slot would not know the device, and must not answer "no streams" for it.
  if (Devices::torch_type(located.device.device_type) != tensor.device().type()) {
    refuse("torch exports ", tensor.device().str(), " as ", dlx::to_string(located.device),
           ", which stands for another backend here or for none; upgrade torch_dlpack_ext, or call "
           "its uninstall()");
  }
  out.device = located.device;
  if (tensor.numel() == 0) return;
  if (dlx::has_opaque_data(located.device.device_type)) {
    // Some versions add the offset to the handle.
    out.data = tensor.storage().mutable_data();
    out.byte_offset = tensor.storage_offset() * tensor.itemsize();
  } else {
    out.data = reinterpret_cast<void*>(exported.view().address());
  }
}

at::Tensor alias(const dlx::ValidView& view, c10::Device device, c10::ScalarType dtype) {
  const PlainDispatch plain;
  const c10::IntArrayRef shape(view.shape().data(), view.shape().size());
  // ATen cannot find the device of a NULL pointer on every backend.
  if (view.footprint().elements == 0 && !device.is_cpu()) return empty(shape, dtype, device);
  // ATen's converter would take the memory for PrivateUse1's, which has the same DLPack code.
  if (device.type() == c10::kMTIA) {
    auto maker = at::for_blob(const_cast<void*>(view.data<const void>()), shape);
    const dlx::Extents strides = view.strides();
    if (strides.size() != 0) maker.strides(c10::IntArrayRef(strides.data(), strides.size()));
    return maker.options(at::device(device).dtype(dtype)).target_device(device).make_tensor();
  }
  // Versions differ on byte_offset and on which memory types they know, so ATen sees neither.
  DLManagedTensor plain_tensor{view.raw(), nullptr, nullptr};
  DLTensor& tensor = plain_tensor.dl_tensor;
  tensor.device = Devices::to_dlpack(device);
  if (!dlx::has_opaque_data(tensor.device.device_type) || tensor.data == nullptr) {
    tensor.data = const_cast<void*>(view.data<const void>());
    tensor.byte_offset = 0;
  }
  at::Tensor result = at::fromDLPack(&plain_tensor, [](void* /*data*/) {});
  if (result.storage_offset() * result.itemsize() != tensor.byte_offset) {
    refuse("this torch cannot import byte_offset ", tensor.byte_offset, " on ", device.str(),
           "; pass a tensor that starts its buffer");
  }
  return result;
}

at::Tensor empty(c10::IntArrayRef shape, c10::ScalarType dtype, c10::Device device, bool pinned) {
  const PlainDispatch plain;
  return at::_ops::empty_memory_format::call(c10::fromIntArrayRefSlow(shape), dtype, c10::kStrided,
                                             device, pinned, std::nullopt);
}

}  // namespace torch_dlpack_ext::aten
