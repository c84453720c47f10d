cmake_minimum_required(VERSION 3.18)
project(leadout LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NOSTRIP
  csrc/module.cpp csrc/dispatch.cpp csrc/pool.cpp csrc/linear.cpp csrc/packing.cpp csrc/decoder.cpp
  csrc/draft_cell.cpp
  csrc/layers/attention.cpp csrc/layers/experts.cpp csrc/layers/layer.cpp csrc/layers/recurrent.cpp)
target_include_directories(_native PRIVATE csrc)
target_link_libraries(_native PRIVATE Threads::Threads)

# A compiler that fused multiplies and adds as it pleased would round one sum in two ways.
set(STRICT_ARITHMETIC -ffp-contract=off -fno-math-errno -Wall -Wextra)
target_compile_options(_native PRIVATE ${STRICT_ARITHMETIC})

# The arithmetic is compiled once for each instruction set, and dispatch.cpp chooses at run time.
function(add_kernel_set name)
  add_library(${name} OBJECT csrc/kernel_set.cpp)
  target_include_directories(${name} PRIVATE csrc)
  target_compile_definitions(${name} PRIVATE KERNEL_SET=${name} SIMD_HEADER="simd/${name}.h")
  target_compile_options(${name} PRIVATE ${STRICT_ARITHMETIC} -fvisibility=hidden ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_kernel_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Prefetches for writing, which is a no-op on the few processors that lack it.
  target_compile_options(_native PRIVATE -mprfchw)
  add_kernel_set(avx2 -mavx2 -mfma -mf16c)
  set(AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  add_kernel_set(avx512bw ${AVX512})
  add_kernel_set(avx512 ${AVX512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernel_set(neon -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION leadout/kernels)
add_subdirectory(csrc/drafting)
