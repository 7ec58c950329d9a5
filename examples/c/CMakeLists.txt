cmake_minimum_required(VERSION 3.19)
project(filter LANGUAGES C CXX)  # the static library needs the C++ linker

find_package(fastgru CONFIG QUIET)
if(NOT fastgru_FOUND)
  add_subdirectory(../.. fastgru)
endif()

add_executable(filter filter.c)
target_link_libraries(filter PRIVATE fastgru::fastgru)
