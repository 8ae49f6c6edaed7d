cmake_minimum_required(VERSION 3.18)
project(tf_embedvar LANGUAGES CXX)

option(EV_OPS "Build the TensorFlow ops" ON)
option(EV_TESTS "Build the C++ tests" OFF)
set(EV_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra)
if(EV_SANITIZE)
  add_compile_options(-fsanitize=${EV_SANITIZE} -fno-sanitize-recover=all -g1 -O1)
  add_link_options(-fsanitize=${EV_SANITIZE})
endif()

find_package(Threads REQUIRED)
file(GLOB core_sources CONFIGURE_DEPENDS custom_ops/core/*.cc)
add_library(embedvar_core STATIC ${core_sources})
target_include_directories(embedvar_core PUBLIC custom_ops)
target_link_libraries(embedvar_core PUBLIC Threads::Threads)
# No fused multiply-add, so that every instruction set gives the same bits. The rest let short
# loops over a row become vector code rather than library calls.
target_compile_options(embedvar_core PRIVATE
  -ffp-contract=off -fno-math-errno -fno-trapping-math
  $<$<CXX_COMPILER_ID:GNU>:-fno-tree-loop-distribute-patterns>)

target_compile_options(embedvar_core PUBLIC -fopenmp-simd)

if(EV_OPS)
  add_subdirectory(custom_ops/ops)
endif()
if(EV_TESTS)
  add_subdirectory(custom_ops/tests)
endif()
