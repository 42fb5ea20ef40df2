# The C++ kit as a subproject, for add_subdirectory() or FetchContent. It defines dlx::dlx, and
# needs neither torch nor this package installed. pip builds the rest.
cmake_minimum_required(VERSION 3.18)
project(dlx NONE)

add_library(dlx INTERFACE)
add_library(dlx::dlx ALIAS dlx)
target_include_directories(dlx INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}/csrc/include")
target_compile_features(dlx INTERFACE cxx_std_17)

include(csrc/cmake/dlxNeighbours.cmake)
target_compile_options(dlx INTERFACE ${_dlx_options})
