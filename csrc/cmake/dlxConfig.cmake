# Defines dlx::dlx, the header-only kit. A target that uses dlx/python.h also links Python::Module,
# as Python_add_library() does. Set DLX_DLPACK_INCLUDE_DIR to choose a DLPack header.
if(TARGET dlx::dlx)
  return()
endif()

get_filename_component(_dlx_root "${CMAKE_CURRENT_LIST_DIR}/.." ABSOLUTE)

# Torch's copy lies beside this package, or in a conda prefix.
set(_dlx_hints "${_dlx_root}/../../torch/include" "${_dlx_root}/../../../../../include")
if(Python_EXECUTABLE AND NOT DLX_DLPACK_INCLUDE_DIR)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u, sys; print(u.find_spec('torch').submodule_search_locations[0], sys.base_prefix, sep='/include;', end='/include')"
    OUTPUT_VARIABLE _dlx_torch_hints
    ERROR_QUIET)
  list(PREPEND _dlx_hints ${_dlx_torch_hints})
endif()
find_path(DLX_DLPACK_INCLUDE_DIR NAMES dlpack/dlpack.h ATen/dlpack.h HINTS ${_dlx_hints})

add_library(dlx::dlx INTERFACE IMPORTED)
target_include_directories(dlx::dlx INTERFACE "${_dlx_root}/include")
if(DLX_DLPACK_INCLUDE_DIR) # without one, the kit declares DLPack's types itself
  target_include_directories(dlx::dlx INTERFACE "${DLX_DLPACK_INCLUDE_DIR}")
endif()
target_compile_features(dlx::dlx INTERFACE cxx_std_17)

include("${CMAKE_CURRENT_LIST_DIR}/dlxNeighbours.cmake")
target_compile_options(dlx::dlx INTERFACE ${_dlx_options})
