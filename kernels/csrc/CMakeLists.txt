cmake_minimum_required(VERSION 3.18)
project(baton_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# The kernels write every fused multiply-add explicitly. One that the compiler chose could differ
# between two instances of a template, and so between batch sizes and between processors.
add_compile_options(-ffp-contract=off -fno-math-errno -fno-strict-aliasing)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")  # the kernels unroll by hand, so -O3 only slows the build

find_package(Threads REQUIRED)
add_library(baton_core STATIC core_claims.cpp dispatch.cpp elementary.cpp program.cpp replaced.cpp thread_pool.cpp)
target_link_libraries(baton_core PUBLIC Threads::Threads)

# isa.cpp holds every kernel, and is compiled once for each instruction set.
function(add_isa name)
  string(TOUPPER ${name} upper)
  add_library(isa_${name} OBJECT isa.cpp)
  target_compile_definitions(isa_${name} PRIVATE BATON_ISA=${name} BATON_${upper})
  target_compile_options(isa_${name} PRIVATE -Wall -Wextra ${ARGN})
  target_sources(baton_core PRIVATE $<TARGET_OBJECTS:isa_${name}>)
endfunction()

add_isa(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  add_isa(avx512 ${avx512})
  add_isa(avx512_bf16 ${avx512} -mavx512vbmi -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon)
endif()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native module.cpp)
  target_link_libraries(_native PRIVATE baton_core)
  install(TARGETS _native DESTINATION baton_kernels/cpu)
endif()
