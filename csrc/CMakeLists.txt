cmake_minimum_required(VERSION 3.19)
if(DEFINED ENV{MACOSX_DEPLOYMENT_TARGET} AND "$ENV{MACOSX_DEPLOYMENT_TARGET}" VERSION_LESS 11)
  set(ENV{MACOSX_DEPLOYMENT_TARGET} 11.0)  # Python's may predate C++20's library
endif()
project(fastgru LANGUAGES NONE)

option(FASTGRU_ZIG "Build with the ziglang package even where there is another compiler" OFF)
option(FASTGRU_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

# NVRTC compiles these on the user's machine. An editable install reads them where they are.
if(NOT FASTGRU_EDITABLE)
  install(DIRECTORY cuda DESTINATION fastgru/csrc)
  install(FILES gates.h DESTINATION fastgru/csrc)
endif()

# Without a suitable compiler the package still installs; `python -m fastgru info` shows this note.
macro(build_without_kernels reason)
  message(WARNING "Installing without the C++ kernels: ${reason}")
  file(WRITE "${CMAKE_BINARY_DIR}/build_problem.txt" "${reason}\n")
  install(FILES "${CMAKE_BINARY_DIR}/build_problem.txt" DESTINATION fastgru)
  return()
endmacro()

if(FASTGRU_PROBLEM)
  build_without_kernels("${FASTGRU_PROBLEM}")
endif()

# The system's compiler, except on Windows: the kernels use vector extensions that MSVC lacks.
if(NOT WIN32 AND NOT FASTGRU_ZIG)
  include(CheckLanguage)
  check_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER)
  include(${CMAKE_CURRENT_LIST_DIR}/zig.cmake)
endif()
if(NOT CMAKE_CXX_COMPILER)
  build_without_kernels("no C++ compiler was found when fastgru was installed")
endif()
enable_language(CXX)
set(oldest_GNU 11)
set(oldest_Clang 16)
set(oldest_AppleClang 15)
set(oldest ${oldest_${CMAKE_CXX_COMPILER_ID}})
if(NOT oldest OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS oldest)
  build_without_kernels(
    "it needs GCC 11 or Clang 16, and found ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
endif()
find_package(Python COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  build_without_kernels("Python's headers were not found when fastgru was installed")
endif()
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

if(FASTGRU_SANITIZE)
  add_compile_options(-g1 -fsanitize=address,undefined -fno-sanitize-recover=all -DFASTGRU_SANITIZE)
  add_link_options(-fsanitize=address,undefined)
endif()

add_subdirectory(core)
add_subdirectory(c EXCLUDE_FROM_ALL)  # for the cross builds' tests, which compile the core once
nanobind_add_module(_cpu NOMINSIZE python/module.cpp)
target_link_libraries(_cpu PRIVATE fastgru_core)
install(TARGETS _cpu LIBRARY DESTINATION fastgru)
