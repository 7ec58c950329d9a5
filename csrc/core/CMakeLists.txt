# The core alone, as the static library `fastgru_core`. It needs only GCC 11 or Clang 16.
# `fastgru_objects` lists its object files, for a library that is to hold them itself.

if(MSVC)
  message(FATAL_ERROR "fastgru's kernels need the clang++ or g++ driver, not MSVC's")
endif()

# -O2: the tiles are unrolled by hand, and -O3's own unrolling only adds size and build time.
# -fno-fast-math: a parent project may have set -ffast-math, which breaks the kernels' rounding.
function(compile_like_the_core target)
  set_target_properties(${target} PROPERTIES CXX_STANDARD 20 CXX_VISIBILITY_PRESET hidden
                                             POSITION_INDEPENDENT_CODE ON)
  target_compile_options(${target} PRIVATE -O2 -fno-fast-math)
endfunction()

add_library(fastgru_common OBJECT frozen.cpp gru.cpp processor.cpp threads.cpp)
if(NOT FASTGRU_INFERENCE_ONLY)
  target_sources(fastgru_common PRIVATE losses.cpp memory_pool.cpp)
endif()
compile_like_the_core(fastgru_common)
set(fastgru_objects $<TARGET_OBJECTS:fastgru_common>)

function(add_instruction_set name)
  add_library(fastgru_${name} OBJECT kernels.cpp)
  compile_like_the_core(fastgru_${name})
  target_compile_definitions(fastgru_${name} PRIVATE FASTGRU_ISA=${name}
                             $<$<BOOL:${FASTGRU_INFERENCE_ONLY}>:FASTGRU_INFERENCE_ONLY>)
  target_compile_options(fastgru_${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  set(fastgru_objects ${fastgru_objects} $<TARGET_OBJECTS:fastgru_${name}> PARENT_SCOPE)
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

add_library(fastgru_core STATIC ${fastgru_objects})
target_include_directories(fastgru_core PUBLIC ..)
target_compile_features(fastgru_core PUBLIC cxx_std_20)
set(fastgru_objects ${fastgru_objects} PARENT_SCOPE)
