# The targets for the headers that bind to a neighbour. Before linking one, the project runs
# find_package(tvm_ffi), and for dlx::libtorch also find_package(Torch).
get_filename_component(_dlx_headers "${CMAKE_CURRENT_LIST_DIR}/../include" ABSOLUTE)

# Typed kernels use an outer constexpr in a lambda, which MSVC's older parser of lambdas refuses.
set(_dlx_options "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<CXX_COMPILER_ID:MSVC>>:/Zc:lambda>")

# For a module that includes dlx/tvm_ffi.h.
add_library(dlx::tvm_ffi INTERFACE IMPORTED GLOBAL)
target_include_directories(dlx::tvm_ffi INTERFACE "${_dlx_headers}")
target_link_libraries(dlx::tvm_ffi INTERFACE tvm_ffi::shared)
target_compile_features(dlx::tvm_ffi INTERFACE cxx_std_17)
target_compile_options(dlx::tvm_ffi INTERFACE ${_dlx_options})

# For a program that includes dlx/libtorch.h. All copies of dlpack.h share one include guard, and
# ATen's may be older than tvm-ffi needs. So each source file gets tvm-ffi's before anything else.
add_library(dlx::libtorch INTERFACE IMPORTED GLOBAL)
target_link_libraries(dlx::libtorch INTERFACE dlx::tvm_ffi torch)
target_compile_features(dlx::libtorch INTERFACE cxx_std_20)
target_compile_options(
  dlx::libtorch
  INTERFACE "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<CXX_COMPILER_ID:MSVC>>:/FIdlpack/dlpack.h>"
            "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<NOT:$<CXX_COMPILER_ID:MSVC>>>:SHELL:-include dlpack/dlpack.h>")
