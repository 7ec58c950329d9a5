# The C library and its test, for `make sanitize`.
cmake_minimum_required(VERSION 3.19)
project(c_test LANGUAGES CXX)
add_subdirectory(../.. fastgru)
add_executable(c_test c_test.cpp)
target_compile_features(c_test PRIVATE cxx_std_20)
target_link_libraries(c_test PRIVATE fastgru::fastgru)
