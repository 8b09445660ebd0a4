# Builds the kernel and its launcher with CANN. `python -m lmcache_ascend.npu.build` runs this.
# CANN's rules need the "Unix Makefiles" generator, a build type, and paths without spaces.
cmake_minimum_required(VERSION 3.16)
project(lmcache_ascend_kernels LANGUAGES C CXX)

# CANN's include reads these two.
set(SOC_VERSION ascend910b1 CACHE STRING "The chip: ascend910b1 is an A2, ascend910_9391 an A3")
set(ASCEND_CANN_PACKAGE_PATH "$ENV{ASCEND_HOME_PATH}" CACHE PATH "The root of CANN")
set(cann "${ASCEND_CANN_PACKAGE_PATH}")

find_file(ASCENDC_RULES ascendc.cmake NO_DEFAULT_PATH PATHS
  "${cann}/tools/tikcpp/ascendc_kernel_cmake"
  "${cann}/compiler/tikcpp/ascendc_kernel_cmake"
  "${cann}/ascendc_devkit/tikcpp/samples/cmake"
  "${cann}/${CMAKE_HOST_SYSTEM_PROCESSOR}-linux/tikcpp/ascendc_kernel_cmake")
if(NOT ASCENDC_RULES)
  message(FATAL_ERROR "No ascendc.cmake under '${cann}': the CANN toolkit is not installed there")
endif()
include("${ASCENDC_RULES}")

ascendc_library(lmcache_ascend_kernel SHARED copy_planes.cpp)

add_library(lmcache_ascend_launcher SHARED launcher.cpp)
target_include_directories(lmcache_ascend_launcher PRIVATE "${cann}/include")
target_link_directories(lmcache_ascend_launcher PRIVATE "${cann}/lib64")
target_link_libraries(lmcache_ascend_launcher PRIVATE lmcache_ascend_kernel ascendcl)
# Both libraries end up in <build>/lib. CANN's include turns CMake's own RPATH handling off.
set_target_properties(lmcache_ascend_launcher PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/lib"
  LINK_FLAGS "-Wl,-rpath,'$ORIGIN'")
