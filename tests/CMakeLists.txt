find_package(GTest 1.12 REQUIRED)
include(GoogleTest)

# Linking the simulator makes it the process's libcuda.so.1, as preloading it does.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/*.cpp)
add_executable(native_tests ${sources})
target_link_libraries(native_tests PRIVATE spillway_core spillway simulated_gpu GTest::gmock_main)
target_include_directories(native_tests PRIVATE native)
target_compile_options(native_tests PRIVATE -O1)
gtest_discover_tests(native_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)

add_executable(thread_tests EXCLUDE_FROM_ALL
  native/runtime/random_program_test.cpp native/ipc/ipc_test.cpp)
target_include_directories(thread_tests PRIVATE native)
target_link_libraries(thread_tests PRIVATE spillway_core simulated_gpu GTest::gmock_main)

# `./dev fuzz` links these with clang, and Python tests compile the others. This target is for the
# warnings and clang-tidy.
add_library(other_programs OBJECT EXCLUDE_FROM_ALL
  fuzz/heap_fuzz.cpp fuzz/settings_fuzz.cpp address_user.cpp segment_registrar.cpp
  workspace_limit.cpp ../examples/libtorch/main.cpp)
target_link_libraries(other_programs PRIVATE spillway_build_settings c10)
target_include_directories(other_programs PRIVATE .. ../allocator)
set_target_properties(other_programs PROPERTIES UNITY_BUILD OFF)
