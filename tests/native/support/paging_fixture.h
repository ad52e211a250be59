// A small GPU with a pager, and a client whose tensors hold a number that each write changes.
#pragma once

#include <list>

#include "support/heap_fixture.h"

namespace spillway {

class PagingTest : public HeapTest, public PagingClient {
 protected:
  static constexpr Bytes kGpuSize = 128_MiB;

  struct Tensor {
    Address address;
    Bytes size;
    Buffer* buffer = nullptr;
    std::uint64_t value = 0;
    bool is_watched = false;
  };
  using Tensors = std::list<Tensor>;

  struct Operand {
    Tensor* tensor;
    bool is_write = false;
  };

  void SetUp() override { start_paging({}); }

  void start_paging(Config config) {
    tensors.clear();
    start(kGpuSize, config, 1, true);
    cudaSetDevice(0);
    get_state().controller.begin_training();
    get_pager().set_client(*this);
    free(get_allocator().allocate(kGpuSize + 2_MiB, {}));
    get_state().empty_cache();
  }

  Pager& get_pager() { return get_state().pager; }
  bool is_on_host(const Tensor& tensor) { return get_allocator().is_on_host(tensor.address); }

  Tensor& create_tensor(Bytes size, CUstream stream = nullptr) {
    Tensor& tensor = tensors.emplace_back(
        get_allocator().allocate_with_paging(size, to_lasting_stream(stream)), size);
    tensor.buffer = get_pager().add_buffer(&tensor, reinterpret_cast<void*>(tensor.address.value),
                                           BufferCategory::kOther, /*is_cleared=*/true);
    run_operator(0, {{&tensor, true}}, stream, AccessPattern::kOutput);
    return tensor;
  }

  void free_tensor(Tensor& tensor) {
    free({reinterpret_cast<std::uintptr_t>(get_pager().remove_buffer(tensor.buffer))});
    tensors.remove_if([&](const Tensor& each) { return &each == &tensor; });
  }

  /// Checks each operand's value, and launches a kernel on it. `meanwhile` runs before the launch.
  void run_operator(
      std::uint64_t signature, const std::vector<Operand>& operands, CUstream stream = nullptr,
      AccessPattern pattern = AccessPattern::kRepeated,
      const std::function<void()>& meanwhile = [] {}) {
    std::vector<BufferAccess> accesses;
    std::vector<Buffer*> buffers;
    for (const auto& [tensor, is_write] : operands) {
      accesses.emplace_back(tensor->buffer, static_cast<std::uint32_t>(buffers.size()), is_write);
      buffers.push_back(tensor->buffer);
    }
    get_pager().hold_buffers({signature, pattern, stream, true, false, accesses});
    const auto addresses =
        operands | std::views::transform([](const Operand& each) { return each.tensor->address; }) |
        std::ranges::to<std::vector>();
    meanwhile();
    for (const auto& [operand, address] : std::views::zip(operands, addresses)) {
      EXPECT_EQ(operand.tensor->address, address) << "a held buffer moved";
      launch(*operand.tensor, operand.is_write, stream);
    }
    get_pager().release_buffers(buffers);
  }

  void launch(Tensor& tensor, bool is_write, CUstream stream) {
    ASSERT_EQ((is_write ? write : read)(stream, tensor.address, tensor.size), CUDA_SUCCESS)
        << get_fault();
    auto& stored = access_as<std::uint64_t>(tensor.address + tensor.size - Bytes{8});
    if (tensor.value != 0) {
      EXPECT_EQ(stored, tensor.value);
    }
    if (is_write) stored = tensor.value = ++last_value_;
  }

  void record_overflow(int /*device*/) noexcept override { ++overflow_count; }
  void record_stop(int /*device*/) noexcept override { ++stop_count; }
  bool are_accesses_known() noexcept override { return true; }
  bool may_release_memory() noexcept override { return may_release; }
  bool repoint(void* owner, void* from, void* to) noexcept override {
    Address& address = static_cast<Tensor*>(owner)->address;
    EXPECT_EQ(address.value, reinterpret_cast<std::uintptr_t>(from));
    address = {reinterpret_cast<std::uintptr_t>(to)};
    return true;
  }
  void set_allocating_owner(void* /*owner*/) noexcept override {}
  void set_watched(void* owner, bool is_watched) noexcept override {
    static_cast<Tensor*>(owner)->is_watched = is_watched;
  }

  Tensors tensors;
  bool may_release = true;
  int overflow_count = 0;
  int stop_count = 0;

 private:
  std::uint64_t last_value_ = 0;
};

}  // namespace spillway
