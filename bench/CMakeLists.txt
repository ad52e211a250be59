find_package(benchmark 1.7 REQUIRED)

add_executable(spillway_replay replay.cpp)
target_include_directories(spillway_replay PRIVATE .. ../allocator)
target_link_libraries(spillway_replay PRIVATE spillway_build_settings spillway c10 benchmark::benchmark)

add_executable(planning_benchmark planning.cpp)
target_link_libraries(planning_benchmark PRIVATE spillway_core benchmark::benchmark)
