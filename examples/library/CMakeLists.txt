cmake_minimum_required(VERSION 3.18)
project(llama_kernels CXX)

find_package(tvm_ffi CONFIG REQUIRED)
find_package(dlx CONFIG REQUIRED)

add_library(kernels MODULE norm.cpp typed.cpp)
target_link_libraries(kernels PRIVATE dlx::tvm_ffi)
set_target_properties(kernels PROPERTIES PREFIX "" SUFFIX ".so")
install(TARGETS kernels LIBRARY DESTINATION llama_kernels)
