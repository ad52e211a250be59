// An extension that uses tensors' addresses without the dispatcher, in each way that real ones do.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAStream.h>

#include <vector>

// The declarations of torch/csrc/utils/pybind.h that an extension's arguments go through. That
// header takes a minute to compile.
// NOLINTBEGIN(readability-identifier-naming)
namespace pybind11 {
struct handle {
  void* object;
};
namespace detail {
template <typename Type, typename = void>
struct type_caster;
template <>
struct type_caster<at::Tensor> {
  at::Tensor value;
  bool load(handle source, bool convert);
};
}  // namespace detail
}  // namespace pybind11
// NOLINTEND(readability-identifier-naming)

namespace {

at::Tensor load_argument(void* object) {
  pybind11::detail::type_caster<at::Tensor> caster;
  caster.load({object}, true);
  return caster.value;
}

void fill(void* address, size_t size, int value) {
  C10_CUDA_CHECK(cudaMemsetAsync(address, value, size, c10::cuda::getCurrentCUDAStream()));
}

at::Tensor allocate(size_t size, const at::Tensor& like) {
  return at::empty({static_cast<std::int64_t>(size)}, like.options().dtype(at::kByte));
}

struct CachedTensor {
  at::Tensor tensor;
  const void* address;
};
// It is never destroyed, since Python is finalized first.
auto& cache = *new std::vector<CachedTensor>;

}  // namespace

extern "C" {

void fill_in_place(void* object, int value) {
  const at::Tensor tensor = load_argument(object);
  fill(tensor.data_ptr(), tensor.nbytes(), value);
}

/// Takes the tensor from the Python object, as THPVariable_Unpack does.
void fill_without_pybind(void** object, int value) {
  const auto& tensor = *reinterpret_cast<at::Tensor*>(object + 2);
  fill(tensor.data_ptr(), tensor.nbytes(), value);
}

/// Reads the address of a temporary, allocates `size` bytes, and only then copies the temporary.
void copy_after_allocating(void* source_object, void* target_object, size_t size) {
  const at::Tensor temporary = load_argument(source_object).clone();
  const at::Tensor target = load_argument(target_object);
  const void* const address = temporary.const_data_ptr();
  const at::Tensor workspace = allocate(size, target);
  fill(workspace.data_ptr(), size, 0x55);
  C10_CUDA_CHECK(cudaMemcpyAsync(target.data_ptr(), address, target.nbytes(), cudaMemcpyDefault,
                                 c10::cuda::getCurrentCUDAStream()));
}

void cache_address(void* object) {
  const at::Tensor tensor = load_argument(object);
  cache.push_back({tensor, tensor.const_data_ptr()});
}

void fill_cached(int value) {
  for (const auto& [tensor, address] : cache) {
    fill(const_cast<void*>(address), tensor.nbytes(), value);
  }
}
}
