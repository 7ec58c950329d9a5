# The C interface: the static `fastgru::fastgru`, and `fastgru::shared`. Each holds the whole core.
add_library(fastgru STATIC)
add_library(fastgru_shared SHARED)
add_library(fastgru::fastgru ALIAS fastgru)
add_library(fastgru::shared ALIAS fastgru_shared)

foreach(library fastgru fastgru_shared)
  compile_like_the_core(${library})
  target_sources(${library} PRIVATE gru.cpp linear.cpp matrix.cpp model.cpp ${fastgru_objects})
  target_include_directories(
    ${library} PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/../include>" PRIVATE ..)
  target_link_libraries(${library} PRIVATE $<$<PLATFORM_ID:Linux>:-pthread>)  # before glibc 2.34
endforeach()

# Until 1.0, a minor release may change the structs.
set_target_properties(fastgru_shared PROPERTIES EXPORT_NAME shared SOVERSION 0.1
                      OUTPUT_NAME fastgru ARCHIVE_OUTPUT_NAME fastgru_shared)
if(WIN32)
  target_compile_definitions(fastgru_shared PRIVATE "FASTGRU_API=__declspec(dllexport)")
else()
  target_compile_definitions(
    fastgru_shared PRIVATE [[FASTGRU_API=__attribute__((visibility("default")))]])
endif()
if(NOT WIN32 AND NOT APPLE)  # libstdc++'s templates are visible whatever the compiler's options
  file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/exports.map" "{ global: fastgru_*; local: *; };\n")
  target_link_options(
    fastgru_shared PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map")
endif()
