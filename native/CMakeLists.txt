cmake_minimum_required(VERSION 3.24)
project(ane_llama VERSION 0.1 LANGUAGES CXX)

option(BUILD_SHARED_LIBS "Build a shared library" ON)
option(ANE_LLAMA_TOOLS "Build ane-llama-run" ON)
option(ANE_LLAMA_PROBE "Build what the tests and benchmarks drive" OFF)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

find_package(executorch 1.5 REQUIRED)

# All but the ExecuTorch engine, so that the tests can put another engine under it.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/executorch_engine\\.cpp$")
add_library(settings INTERFACE)
target_include_directories(settings INTERFACE include src)
target_include_directories(settings SYSTEM INTERFACE ${EXECUTORCH_INCLUDE_DIRS})
target_compile_definitions(settings INTERFACE ${EXECUTORCH_COMPILE_DEFINITIONS})
# Vector loops over the logits; and no fused multiply-add, so that every CPU rounds alike.
target_compile_options(settings INTERFACE
  -Wall -Wextra -fopenmp-simd -fno-trapping-math -ffp-contract=off)
add_library(core OBJECT ${sources})
target_link_libraries(core PRIVATE settings)
# As one unit, since the headers take most of the time.
set_target_properties(core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

add_library(ane_llama src/step/executorch_engine.cpp $<TARGET_OBJECTS:core>)
add_library(ane_llama::ane_llama ALIAS ane_llama)
target_include_directories(ane_llama PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(ane_llama PRIVATE "$<BUILD_INTERFACE:settings;${EXECUTORCH_LIBRARIES}>")
set_target_properties(ane_llama PROPERTIES
  INSTALL_RPATH "${EXECUTORCH_RUNTIME_LIBRARY_DIR}"
  BUILD_RPATH "${EXECUTORCH_RUNTIME_LIBRARY_DIR}")
install(TARGETS ane_llama EXPORT ane_llama INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/ane_llama)
install(EXPORT ane_llama NAMESPACE ane_llama:: FILE ane_llama-config.cmake DESTINATION ${package})
write_basic_package_version_file(ane_llama-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/ane_llama-config-version.cmake DESTINATION ${package})

if(ANE_LLAMA_TOOLS)
  add_executable(ane-llama-run run/main.cpp run/options.cpp run/output.cpp)
  target_link_libraries(ane-llama-run PRIVATE ane_llama)
  set_target_properties(ane-llama-run PROPERTIES
    INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/../${CMAKE_INSTALL_LIBDIR}")
  install(TARGETS ane-llama-run)
endif()

if(ANE_LLAMA_PROBE)
  add_subdirectory(../tests/native probe)
endif()
