// Feeds arbitrary tensors and prototypes to the real import and allocator, and holds their verdicts
// against 128-bit arithmetic. No data is read, so the pointers may be anything.
#include "../../csrc/table/torch/allocate.h"
#include "../../csrc/table/torch/dtypes.h"
#include "../../csrc/table/torch/import.h"

#include <fuzzer/FuzzedDataProvider.h>

#include <cstdlib>
#include <memory>
#include <optional>

namespace {

using Wide = __int128;
constexpr Wide kLimit = INT64_MAX;

void require(bool holds) {
  if (!holds) std::abort();
}

// Mostly small or near a power of two, where the limits are.
int64_t number(FuzzedDataProvider& input) {
  const auto kind = input.ConsumeIntegral<uint8_t>();
  if (kind < 160) return kind % 8 - (kind > 150 ? 8 : 0);
  if (kind < 224) return static_cast<int64_t>((uint64_t{1} << (kind - 160)) - input.ConsumeBool());
  return input.ConsumeIntegral<int64_t>();
}

// Of exactly the stated length, so that the sanitiser sees any read beyond it.
std::unique_ptr<int64_t[]> numbers(FuzzedDataProvider& input, int32_t rank) {
  if (input.ConsumeIntegral<uint8_t>() > 230) return nullptr;
  const int32_t count = rank < 0 || rank > dlx::kMaxRank ? 0 : rank;
  auto values = std::make_unique<int64_t[]>(count);
  for (int32_t axis = 0; axis < count; ++axis) values[axis] = number(input);
  return values;
}

// The bytes from the first element to the end of the last. Empty where they cannot be counted.
std::optional<Wide> span(const DLTensor& tensor, const int64_t* strides) {
  if (tensor.ndim < 0 || tensor.ndim > dlx::kMaxRank || (tensor.ndim > 0 && !tensor.shape))
    return {};
  Wide product = 1;
  Wide last = 0;
  bool empty = false;
  for (int32_t axis = tensor.ndim - 1; axis >= 0; --axis) {
    const Wide size = tensor.shape[axis];
    const Wide stride = strides != nullptr ? strides[axis] : product;
    if (size < 0 || stride < 0) return {};
    empty |= size == 0;
    if (size > 0 && last <= kLimit) last += (size - 1) * stride;
    if (size > 0) product *= size;
    if (product > kLimit) return {};
  }
  if (empty) return 0;
  const Wide bytes = std::min(last + 1, kLimit + 1) * (dlx::element_bits(tensor.dtype) / 8);
  return bytes > kLimit ? std::nullopt : std::optional(bytes);
}

void try_import(const DLTensor& source, uint64_t flags) {
  const std::optional<Wide> bytes = span(source, source.strides);
  try {
    const at::Tensor tensor =
        torch_dlpack_ext::alias(dlx::ValidView(source, flags), (flags & dlx::kReadOnly) != 0);
    require(bytes && Wide{tensor.storage().nbytes()} == *bytes);
    require(tensor.sizes() == c10::IntArrayRef(source.shape, source.ndim));
    require(int64_t{8} * tensor.element_size() == dlx::element_bits(source.dtype, flags));
    const Wide start = Wide{reinterpret_cast<uintptr_t>(source.data)} + source.byte_offset;
    require(*bytes == 0 || (source.data != nullptr && start + *bytes <= Wide{UINTPTR_MAX} &&
                            Wide{reinterpret_cast<uintptr_t>(tensor.const_data_ptr())} == start));
  } catch (const dlx::Error& error) {
    // What is plainly fine must not be refused.
    require(error.kind() == dlx::ErrorKind::kBuffer);
    require(!bytes || *bytes > kLimit / 2 || source.data != reinterpret_cast<void*>(4096) ||
            source.byte_offset > 4096 || !dlx::same(source.dtype, dlx::dtype_of<float>) ||
            source.device.device_type != kDLCPU);
  }
}

void try_allocate(const DLTensor& prototype) {
  const std::optional<Wide> bytes = span(prototype, nullptr);
  if (bytes && *bytes > 65536) return;
  try {
    const dlx::Tensor tensor = torch_dlpack_ext::allocate(prototype);
    const dlx::ValidView view = tensor.valid_view();
    require(bytes && view.byte_count() == *bytes && view.is_contiguous());
    if (*bytes > 0) static_cast<char*>(view.data<void>())[view.byte_count() - 1] = 1;
  } catch (const dlx::Error& error) {
    require(error.kind() == dlx::ErrorKind::kBuffer);
  }
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  torch_dlpack_ext::DTypes::initialize();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  const auto unusual = [&] { return input.ConsumeIntegral<uint8_t>() > 200; };
  DLTensor tensor{reinterpret_cast<void*>(4096), dlx::kCpu, 0, dlx::dtype_of<float>, {}, {}, 0};
  tensor.ndim = static_cast<int32_t>(number(input));
  if (unusual()) tensor.data = reinterpret_cast<void*>(number(input));
  if (unusual()) tensor.byte_offset = number(input);
  if (unusual()) tensor.device.device_type = static_cast<DLDeviceType>(number(input));
  if (unusual()) input.ConsumeData(&tensor.dtype, sizeof(tensor.dtype));
  const auto shape = numbers(input, tensor.ndim);
  const auto strides = numbers(input, tensor.ndim);
  tensor.shape = shape.get();
  tensor.strides = strides.get();
  try_import(tensor, input.ConsumeIntegral<uint8_t>());
  try_allocate(tensor);
  return 0;
}
