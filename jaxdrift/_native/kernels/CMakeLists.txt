cmake_minimum_required(VERSION 3.24)
project(jaxdrift LANGUAGES NONE)
include(CheckLanguage)

option(JAXDRIFT_PORTABLE "Build for every instruction set, and not for this machine alone" OFF)
option(JAXDRIFT_STAND_IN "Build the CPU threads that stand in for a GPU in the tests" OFF)
set(JAXDRIFT_OUTPUT "${CMAKE_CURRENT_SOURCE_DIR}/.." CACHE PATH "Where the libraries go")

# The CUDA kernels are not built here, but at their first use: see cuda.py.
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  # What was asked for by name must be built. Otherwise JAX can do the work.
  if(JAXDRIFT_PORTABLE)
    message(FATAL_ERROR "JAXDRIFT_PORTABLE needs GCC or Clang")
  endif()
  message(WARNING "With no GCC or Clang, jaxdrift has no native kernels")
  return()
endif()
enable_language(CXX)
set(CMAKE_CXX_FLAGS_RELEASE "")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE JAXLIB COMMAND_ERROR_IS_FATAL ANY)

# The two -fno- flags change no result: they only free square roots and comparisons from errno and from traps.
add_compile_options(-O2 -DNDEBUG -fno-math-errno -fno-trapping-math -Wall -Wextra -Wno-psabi)
include_directories(SYSTEM "${JAXLIB}/include")

# Each build is a library of its own, so that the linker cannot lend one's instructions to another.
function(add_kernels name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "kernels-" SUFFIX ".so" LIBRARY_OUTPUT_DIRECTORY "${JAXDRIFT_OUTPUT}")
  install(TARGETS ${name} DESTINATION jaxdrift/_native)
endfunction()

function(add_cpu_kernels name vector_bytes)
  if(NOT JAXDRIFT_PORTABLE AND NOT vector_bytes EQUAL WIDEST_HERE)
    # An earlier build may have left it, from other sources.
    file(REMOVE "${JAXDRIFT_OUTPUT}/kernels-${name}.so")
    return()
  endif()
  add_kernels(${name} cpu.cpp)
  target_compile_options(${name} PRIVATE -DVECTOR_BYTES=${vector_bytes} ${ARGN})
  foreach(real double float)
    add_library(${name}-${real} OBJECT steps.cpp)
    set_target_properties(${name}-${real} PROPERTIES POSITION_INDEPENDENT_CODE ON)
    target_compile_options(${name}-${real} PRIVATE -DREAL=${real} -DVECTOR_BYTES=${vector_bytes} ${ARGN})
    # GCC mixes independent chains of operations only if it is asked to.
    target_compile_options(${name}-${real} PRIVATE "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")
    target_sources(${name} PRIVATE $<TARGET_OBJECTS:${name}-${real}>)
  endforeach()
endfunction()

if(CMAKE_CROSSCOMPILING)
  set(WIDEST_HERE 16)
else()
  try_run(WIDEST_HERE compiles "${CMAKE_BINARY_DIR}/processor" "${CMAKE_CURRENT_SOURCE_DIR}/processor.cpp"
    COMPILE_DEFINITIONS -DAS_PROGRAM)
endif()
add_kernels(processor processor.cpp)
add_cpu_kernels(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(avx2 32 -mavx2 -mfma)
  add_cpu_kernels(avx512 64 -mavx512f -mavx512dq -mfma)
endif()

if(JAXDRIFT_STAND_IN)
  add_kernels(threads ../../../tests/native/threads.cpp)
  target_compile_options(threads PRIVATE -DVECTOR_BYTES=0 -O0)
endif()
