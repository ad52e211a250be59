# `c10`: the headers and the two small libraries of the installed PyTorch that hold its allocators.
# PyTorch's own CMake package would insist on a CUDA toolkit.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "from importlib.util import find_spec; print(*find_spec('torch').submodule_search_locations)"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(c10 INTERFACE)
target_include_directories(c10 SYSTEM INTERFACE "${torch_root}/include")
target_link_libraries(c10 INTERFACE "${torch_root}/lib/libc10.so" "${torch_root}/lib/libc10_cuda.so")
