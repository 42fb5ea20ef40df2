// from_dlpack, step 3 of 4: sharing or copying.
#pragma once

#include "import_options.h"

#include <optional>

#include <dlx/core/view.h>

#include "../torch/devices.h"
#include "../torch/import.h"

namespace torch_dlpack_ext::binding {

// The device of the copy; empty where the memory is shared. Refuses what copy=False forbids.
DLX_INLINE std::optional<c10::Device> decide_copy(const dlx::ValidView& view,
                                                  const ImportOptions& options) {
  const int32_t reversed = find_reversed_axis(view, /*unused_too=*/false);
  const bool moves = options.device && *options.device != Devices::to_torch(view.device());
  if (DLX_UNLIKELY(options.copy == true || moves || reversed >= 0 || is_misaligned(view))) {
    const c10::Device origin = Devices::to_torch(view.device());
    if (options.copy != false) return options.device.value_or(origin);
    if (moves) refuse_copy("moving from " + origin.str() + " to " + options.device->str());
    if (reversed >= 0) {
      refuse_copy("the stride on axis " + std::to_string(reversed) + " is negative, which");
    }
    refuse_copy("the data is not aligned to the size of " + dlx::to_string(view.dtype()) +
                ", which");
  }
  if (options.copy == false && (view.flags() & dlx::kCopied) != 0 &&
      !PyCapsule_CheckExact(options.source)) {
    refuse_copy(std::string(Py_TYPE(options.source)->tp_name) + " can only export a copy, so it");
  }
  return std::nullopt;
}

}  // namespace torch_dlpack_ext::binding
