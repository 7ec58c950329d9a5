cmake_minimum_required(VERSION 3.19)
project(timing LANGUAGES C CXX)
add_subdirectory(../.. fastgru)
add_executable(timing timing.c)
target_compile_options(timing PRIVATE -O2)
target_include_directories(timing PRIVATE "${PROJECT_BINARY_DIR}")  # for models.h
target_link_libraries(timing PRIVATE fastgru::fastgru)
