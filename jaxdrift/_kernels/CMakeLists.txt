cmake_minimum_required(VERSION 3.24)
project(jaxdrift LANGUAGES NONE)
include(CheckLanguage)

option(JAXDRIFT_CPU "Build the CPU kernels" ON)
option(JAXDRIFT_PORTABLE "Build for every instruction set and any card, and not for this machine alone" OFF)
option(JAXDRIFT_STAND_IN "Build the CPU threads that stand in for a GPU in the tests" OFF)
set(JAXDRIFT_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO to try where there is a card")
set(JAXDRIFT_OUTPUT "${CMAKE_CURRENT_SOURCE_DIR}/../_native" CACHE PATH "Where the libraries go")

# What was asked for by name must be built. Anything else may be left out, since JAX can do its work.
function(cannot_build is_asked_for why)
  if(is_asked_for)
    message(FATAL_ERROR "${why}")
  endif()
  message(WARNING "${why}")
endfunction()
set(CUDA_IS_ASKED_FOR OFF)
if(JAXDRIFT_CUDA AND NOT JAXDRIFT_CUDA STREQUAL "AUTO")
  set(CUDA_IS_ASKED_FOR ON)
endif()

check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  if(JAXDRIFT_PORTABLE OR CUDA_IS_ASKED_FOR)
    set(IS_ASKED_FOR ON)
  endif()
  cannot_build("${IS_ASKED_FOR}" "With no GCC or Clang, jaxdrift has no native kernels")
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

if(JAXDRIFT_CPU)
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
endif()

if(JAXDRIFT_STAND_IN)
  add_kernels(threads ../../tests/native/threads.cpp)
  target_compile_options(threads PRIVATE -DVECTOR_BYTES=0 -O0)
endif()

find_program(NVIDIA_SMI nvidia-smi)
if(NVIDIA_SMI)
  execute_process(COMMAND "${NVIDIA_SMI}" --list-gpus OUTPUT_VARIABLE cards ERROR_QUIET)
  string(REGEX MATCH "^GPU" HAS_CARD "${cards}")
endif()
if(CUDA_IS_ASKED_FOR OR (JAXDRIFT_CUDA AND HAS_CARD))
  find_program(NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT NVCC)
    cannot_build("${CUDA_IS_ASKED_FOR}" "With no nvcc, jaxdrift has no CUDA kernels")
    return()
  endif()
  # The driver compiles the code of one architecture for any later card. 75 is the oldest that CUDA 13 knows.
  set(architectures "$ENV{CUDAARCHS}")
  if(NOT architectures AND HAS_CARD AND NOT JAXDRIFT_PORTABLE)
    set(architectures native)
  elseif(NOT architectures)
    set(architectures 75)
  endif()
  list(TRANSFORM architectures REPLACE "^([0-9]+).*" "-gencode=arch=compute_\\1,code=[sm_\\1,compute_\\1]")
  list(TRANSFORM architectures PREPEND "-arch=" REGEX "^[a-z]")

  # It is a command of its own, and not a language of the project, so that its failure can leave the rest standing.
  set(library "${JAXDRIFT_OUTPUT}/kernels-cuda.so")
  if(NOT CUDA_IS_ASKED_FOR)
    set(otherwise || "${CMAKE_COMMAND}" -E echo "Warning: nvcc failed, so jaxdrift has no CUDA kernels")
  endif()
  separate_arguments(own_flags UNIX_COMMAND "$ENV{CUDAFLAGS}")
  # 1675 objects to GCC's pragmas, which tune the loops for a CPU.
  add_custom_target(cuda ALL
    COMMAND "${CMAKE_COMMAND}" -E rm -f "${library}"
    COMMAND "${NVCC}" -std=c++17 -shared -DNDEBUG -DVECTOR_BYTES=0 -Xcompiler=-fPIC,-fvisibility=hidden
      --expt-relaxed-constexpr -diag-suppress=1675 --split-compile=0 -isystem "${JAXLIB}/include" ${architectures}
      ${own_flags} "${CMAKE_CURRENT_SOURCE_DIR}/cuda.cu" -o "${library}" ${otherwise}
    COMMENT "Compiling the CUDA kernels" VERBATIM)
  install(FILES "${library}" DESTINATION jaxdrift/_native OPTIONAL)
endif()
