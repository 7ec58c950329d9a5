# The core alone, as the static library `fastgru_core`. It needs only GCC 11 or Clang 16.
cmake_minimum_required(VERSION 3.19)
if(NOT PROJECT_NAME)
  project(fastgru_core LANGUAGES CXX)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(fastgru_core STATIC gru.cpp losses.cpp memory_pool.cpp processor.cpp threads.cpp)
target_include_directories(fastgru_core PUBLIC ..)
target_compile_features(fastgru_core PUBLIC cxx_std_20)
target_compile_options(fastgru_core PRIVATE -O2)

function(add_instruction_set name)
  add_library(fastgru_${name} OBJECT kernels.cpp)
  target_compile_definitions(fastgru_${name} PRIVATE FASTGRU_ISA=${name})
  # The tiles are unrolled by hand; -O3's own unrolling and cloning only add size and build time.
  target_compile_options(fastgru_${name} PRIVATE -O2 -ffp-contract=fast -fno-math-errno ${ARGN})
  target_sources(fastgru_core PRIVATE $<TARGET_OBJECTS:fastgru_${name}>)
endfunction()

# The compiler is asked, since Python may run under emulation on another processor.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" fastgru_x86)

add_instruction_set(baseline)
if(fastgru_x86)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles([[int main() { asm("{vex} vpdpbusd %ymm0, %ymm0, %ymm0"); }]]
                            fastgru_avx_vnni)
  if(NOT fastgru_avx_vnni)  # binutils before 2.36, as on RHEL 9
    target_compile_definitions(fastgru_avx2 PRIVATE FASTGRU_NO_AVX_VNNI)
  endif()
endif()
