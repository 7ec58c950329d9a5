# The core and its test, with no Python.
cmake_minimum_required(VERSION 3.19)
project(core_test LANGUAGES CXX)
find_package(Threads REQUIRED)
add_subdirectory(../../../csrc/core core)
add_executable(core_test core_test.cpp)
target_link_libraries(core_test PRIVATE fastgru_core Threads::Threads)
