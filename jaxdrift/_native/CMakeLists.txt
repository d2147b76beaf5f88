cmake_minimum_required(VERSION 3.24)
project(jaxdrift LANGUAGES NONE)
include(CheckLanguage)

find_program(NVIDIA_SMI nvidia-smi)
option(JAXDRIFT_CPU "Build the CPU kernels" ON)
option(JAXDRIFT_CUDA "Build the CUDA kernels; by default, where there is a card" ${NVIDIA_SMI})
option(JAXDRIFT_TESTING "Make warnings errors, and build the CPU threads that stand in for a GPU" OFF)
set(JAXDRIFT_OUTPUT "${CMAKE_CURRENT_BINARY_DIR}" CACHE PATH "Where the libraries go")

check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "With no GCC or Clang, jaxdrift has no native kernels and runs on JAX alone")
  return()
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
enable_language(CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE JAXLIB COMMAND_ERROR_IS_FATAL ANY)

# The two -fno- flags change no result: they only free square roots and comparisons from errno and from traps.
set(HOST_FLAGS -O2 -fno-math-errno -fno-trapping-math -Wall -Wextra -Wno-psabi $<$<BOOL:${JAXDRIFT_TESTING}>:-Werror>)

# Each build is a library of its own, so that the linker cannot lend one's instructions to another.
function(add_kernels name source vector_bytes)
  add_library(${name} MODULE ${source})
  set_target_properties(${name} PROPERTIES
    PREFIX "kernels-" SUFFIX ".so" LIBRARY_OUTPUT_DIRECTORY "${JAXDRIFT_OUTPUT}"
    CXX_STANDARD 17 CUDA_STANDARD 17 CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(${name} PRIVATE .)
  target_include_directories(${name} SYSTEM PRIVATE "${JAXLIB}/include")
  target_compile_definitions(${name} PRIVATE VECTOR_BYTES=${vector_bytes})
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${HOST_FLAGS}>" ${ARGN})
  install(TARGETS ${name} DESTINATION jaxdrift/_native)
endfunction()

if(JAXDRIFT_CPU)
  add_kernels(baseline cpu.cpp 16)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_kernels(avx2 cpu.cpp 32 -mavx2 -mfma)
    add_kernels(avx512 cpu.cpp 64 -mavx512f -mavx512dq -mfma)
  endif()
  if(JAXDRIFT_TESTING)
    add_kernels(threads ../../tests/native/threads.cpp 0 -O1)
  endif()
endif()

if(JAXDRIFT_CUDA)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    # The driver compiles this for any later card. CUDAARCHS in the environment replaces it.
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      set(CMAKE_CUDA_ARCHITECTURES 80)
    endif()
    enable_language(CUDA)
    # 1675 objects to GCC's pragmas, which tune the loops for a CPU.
    add_kernels(cuda cuda.cu 0 --expt-relaxed-constexpr -diag-suppress=1675
      $<$<BOOL:${JAXDRIFT_TESTING}>:-Werror=all-warnings>)
  else()
    message(WARNING "With no nvcc, jaxdrift has no CUDA kernels")
  endif()
endif()
