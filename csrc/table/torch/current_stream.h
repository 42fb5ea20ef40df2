// Torch's current stream, with no CUDA toolkit at build time.
#pragma once

#include "internals.h"

namespace torch_dlpack_ext {

// NULL for the default stream and for a device without streams; throws rather than guess.
// Takes the GIL where it needs it.
void* current_stream(DLDevice device);

// Makes the stream `consumer` wait for torch's current one on a CUDA or ROCm device. False where
// this build cannot do that from C++.
bool order_after_current(c10::Device device, void* consumer);

// Whether torch's C function for the CUDA or ROCm stream was found. Makes no device call.
bool resolves_gpu_stream() noexcept;

}  // namespace torch_dlpack_ext
