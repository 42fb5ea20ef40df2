// Setting up the ownership model, which "Ownership" in docs/architecture.md explains.
#pragma once

#include "claim.h"
#include "import.h"
#include "link.h"
#include "own/pins.h"
#include "sweep.h"

namespace torch_dlpack_ext {

// Call once, with the GIL, before any export or import.
inline void initialize_ownership() {
  Pins::initialize();
  Claim::initialize();
  Links::initialize();
  initialize_imports();
  watch_collections();
}

}  // namespace torch_dlpack_ext
