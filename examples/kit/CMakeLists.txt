# cmake -B build -Ddlx_DIR="$(python -m torch_dlpack_ext cmakedir)" && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(dlx_examples CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(dlx CONFIG REQUIRED)

foreach(example axpb tiny_array)
  Python_add_library(${example} MODULE WITH_SOABI ${example}.cpp)
  target_link_libraries(${example} PRIVATE dlx::dlx)
endforeach()
