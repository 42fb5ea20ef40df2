cmake_minimum_required(VERSION 3.18)
project(runner CXX)

find_package(Torch CONFIG REQUIRED)
find_package(tvm_ffi CONFIG REQUIRED)
find_package(dlx CONFIG REQUIRED)

add_executable(run run.cpp)
target_link_libraries(run PRIVATE dlx::libtorch)
