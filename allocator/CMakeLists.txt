find_package(spdlog 1.10 REQUIRED)
find_package(fmt 9.1 REQUIRED)

include(../cmake/Layers.cmake)
spillway_add_layer(base)
spillway_add_layer(os base)
spillway_add_layer(driver os)
spillway_add_layer(stats base)
spillway_add_layer(streams driver)
spillway_add_layer(spans streams)
spillway_add_layer(heap spans stats)
spillway_add_layer(ipc heap)
spillway_add_layer(offload heap)
spillway_add_layer(paging offload)
spillway_add_layer(runtime ipc paging)
spillway_add_layer(api runtime)
spillway_add_layer(loader api)

# The layers below the C interface, which the native tests link to.
file(GLOB core_sources CONFIGURE_DEPENDS
  os/*.cpp driver/*.cpp streams/*.cpp spans/*.cpp heap/*.cpp ipc/*.cpp offload/*.cpp paging/*.cpp
  runtime/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/log.cpp$")
add_library(spillway_core STATIC ${core_sources})
target_link_libraries(spillway_core PUBLIC spillway_build_settings)
target_include_directories(spillway_core PUBLIC .)
add_dependencies(spillway_core spillway_layer_check)
set_target_properties(spillway_core PROPERTIES CXX_VISIBILITY_PRESET hidden)

# It is loaded into processes that may hold an older C++ runtime, so it brings its own, hidden, and
# needs only glibc. It has fork handlers and deleters out, so it is never unloaded.
file(GLOB api_sources CONFIGURE_DEPENDS api/*.cpp loader/*.cpp runtime/log.cpp)
add_library(spillway SHARED ${api_sources})
target_link_libraries(spillway PRIVATE spillway_core fmt::fmt-header-only)
target_include_directories(spillway SYSTEM PRIVATE
  "$<TARGET_PROPERTY:spdlog::spdlog_header_only,INTERFACE_INCLUDE_DIRECTORIES>")
target_compile_definitions(spillway PRIVATE
  SPDLOG_FMT_EXTERNAL SPILLWAY_VERSION="${PROJECT_VERSION}")
target_compile_options(spillway PRIVATE -fno-plt)
target_link_options(spillway PRIVATE -static-libstdc++ -static-libgcc LINKER:-z,nodelete)
spillway_export_only(spillway api/exports.map)

# The library embeds the adapter's source, with the only headers that the adapter may include.
file(GLOB adapter_sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" torch/*)
foreach(path IN LISTS adapter_sources
        ITEMS api/spillway.h api/internal_api.h api/python_bindings.h base/paging_interface.h
              base/spin_lock.h base/stat_set.h base/thread_annotations.h base/trace_action.h)
  string(MAKE_C_IDENTIFIER "${path}" name)
  string(APPEND arrays "constexpr unsigned char ${name}[] = {\n"
    "#embed \"${CMAKE_CURRENT_SOURCE_DIR}/${path}\"\n};\n")
  string(APPEND entries "    SourceFile{.path = \"${path}\", .bytes = ${name}},\n")
endforeach()
file(CONFIGURE OUTPUT generated/adapter_sources.inc
  CONTENT "${arrays}constexpr std::array kSources{\n${entries}};\n")
target_include_directories(spillway SYSTEM PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/generated")

if(SPILLWAY_DEVELOP)
  # libspillway.so compiles the adapter at run time. This copy is for the warnings and clang-tidy.
  add_library(spillway_adapter_check OBJECT EXCLUDE_FROM_ALL torch/attach.cpp)
  target_link_libraries(spillway_adapter_check PRIVATE spillway_build_settings c10)
  target_include_directories(spillway_adapter_check PRIVATE .)
  set_target_properties(spillway_adapter_check PROPERTIES CXX_STANDARD 20)
endif()
