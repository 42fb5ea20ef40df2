// Python's collector cannot see that an export or a link holds its source, so `t.data = result` or
// `t.kept = result` would never be freed. Before each full collection, we let go of the sources
// that nothing needs.
#pragma once

namespace torch_dlpack_ext {

// Repeatable. Needs the GIL.
void watch_source_cycles();

}  // namespace torch_dlpack_ext
