# The C library, which needs no Python: see docs/deployment.md. `pip` builds from csrc/ instead.
cmake_minimum_required(VERSION 3.19)
project(fastgru VERSION 0.1.0 LANGUAGES CXX)

set(FASTGRU_INFERENCE_ONLY ON)  # leaves out the backward pass and the losses
add_subdirectory(csrc/core)
add_subdirectory(csrc/c)

string(COMPARE EQUAL "${CMAKE_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}" is_top_level)
option(FASTGRU_INSTALL "Install the libraries, the header and the CMake package" ${is_top_level})
if(NOT is_top_level AND NOT FASTGRU_INSTALL)
  set_target_properties(fastgru_shared PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

if(FASTGRU_INSTALL)
  include(CMakePackageConfigHelpers)
  include(GNUInstallDirs)
  set(package "${CMAKE_INSTALL_LIBDIR}/cmake/fastgru")
  install(TARGETS fastgru fastgru_shared EXPORT fastgru
          INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
  install(FILES csrc/include/fastgru.h TYPE INCLUDE)
  install(EXPORT fastgru NAMESPACE fastgru:: FILE fastgru-config.cmake DESTINATION "${package}")
  write_basic_package_version_file(fastgru-config-version.cmake COMPATIBILITY SameMinorVersion)
  install(FILES "${PROJECT_BINARY_DIR}/fastgru-config-version.cmake" DESTINATION "${package}")
endif()
