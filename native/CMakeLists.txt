cmake_minimum_required(VERSION 3.18...3.31)
project(qiln LANGUAGES CXX)
include(CheckCXXCompilerFlag)

option(QILN_PYTHON "Build the Python module" ON)
option(QILN_SELFTEST "Build the self-test, which needs no Python" OFF)
set(QILN_SANITIZE "" CACHE STRING "What to pass to -fsanitize=")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
include_directories(.)
# A multiply and an add must round twice unless the source says fma, or bits would vary by build.
add_compile_options(-ffp-contract=off -fno-math-errno -Werror=switch)
if(QILN_SANITIZE)
  add_compile_options(-fsanitize=${QILN_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${QILN_SANITIZE})
  add_compile_definitions(QILN_SANITIZE)
endif()

find_package(Threads REQUIRED)
add_library(qiln_core STATIC
  kernels/dispatch.cpp packing.cpp sampling.cpp
  ops/attention.cpp ops/experts.cpp ops/rowwise.cpp
  runtime/adapter.cpp runtime/kv_cache.cpp runtime/memory.cpp
  runtime/model.cpp runtime/pool.cpp runtime/program.cpp runtime/projector.cpp)
target_compile_options(qiln_core PRIVATE -Wall -Wextra)
target_link_libraries(qiln_core PUBLIC Threads::Threads)

# The kernels, once more: for the instruction set `name`, with the flags that follow `header`.
function(add_kernels name header)
  add_library(kernels_${name} OBJECT kernels/table.cpp)
  target_compile_options(kernels_${name} PRIVATE -Wall -Wno-maybe-uninitialized -Wno-uninitialized
                                                 -Wno-unknown-warning-option ${ARGN})
  target_compile_definitions(kernels_${name} PRIVATE
    QILN_ISA_HEADER="${header}" QILN_ISA_NAME="${name}" QILN_ISA_TABLE=kernels_${name})
  target_sources(qiln_core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
  set_property(SOURCE kernels/dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS QILN_WITH_${name})
endfunction()

add_kernels(portable vector/portable.h)
set(machine ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(machine ${CMAKE_OSX_ARCHITECTURES})
endif()
if(machine MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_kernels(avx2 vector/avx2.h ${avx2})
  check_cxx_compiler_flag(-mavx512vnni QILN_COMPILES_AVX512)
  if(QILN_COMPILES_AVX512)
    add_kernels(avx512 vector/avx512.h ${avx512})
    add_kernels(avx512vbmi vector/avx512.h ${avx512} -mavx512vbmi)
  endif()
  check_cxx_compiler_flag(-mavxvnni QILN_COMPILES_AVXVNNI)
  if(QILN_COMPILES_AVXVNNI)
    add_kernels(avxvnni vector/avx2.h ${avx2} -mavxvnni)
  endif()
elseif(machine MATCHES "^(aarch64|arm64)$")
  add_kernels(neon vector/neon.h -march=armv8.2-a+dotprod)
endif()

if(QILN_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native python/module.cpp python/model.cpp python/program.cpp)
  target_link_libraries(_native PRIVATE qiln_core)
  install(TARGETS _native LIBRARY DESTINATION qiln)
endif()

if(QILN_SELFTEST)
  add_subdirectory(selftest)
endif()
