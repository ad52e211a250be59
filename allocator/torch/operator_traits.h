// Derives from an operator's schema what it does to its tensors.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "base/paging_interface.h"

namespace spillway::adapter {

struct OperatorTraits {
  /// False for a view, which accesses no memory, and for a range that is not an operator.
  bool is_monitored = false;
  AccessPattern pattern = AccessPattern::kRepeated;
  /// It copies, so it is kInPlace if the other side is the CPU.
  bool is_copy = false;
  /// Its kernel is not ATen's, so its schema may be wrong.
  bool is_custom = false;
  /// Its tensors are used later, by other streams, processes or storages.
  bool pins_buffers = false;
  /// It requires a DataPtr whose context is its address.
  bool is_lazy_clone = false;
  /// A bit for each argument. The last stands for all the rest too.
  std::uint64_t write_mask = 0;

  [[nodiscard]] bool writes_argument(size_t index) const {
    return (write_mask >> std::min<size_t>(index, 63) & 1U) != 0;
  }

  static OperatorTraits from_schema(const c10::FunctionSchema& schema) {
    const std::string_view name = schema.name();
    const auto has_part = [name](std::string_view part) { return name.find(part) != name.npos; };
    if (name.starts_with("profiler::")) return {};
    if (!name.starts_with("aten::")) {
      return {.is_monitored = true,
              .is_custom = true,
              .pins_buffers = has_part("c10d") || has_part("symm_mem") || has_part("_dtensor::"),
              .write_mask = ~std::uint64_t{0}};
    }
    const auto& results = schema.returns();
    if (std::ranges::any_of(results, is_view)) return {};

    OperatorTraits traits{.is_monitored = true,
                          .is_copy = name == "aten::copy_" || name == "aten::_to_copy",
                          .pins_buffers = name == "aten::_lazy_clone",
                          .is_lazy_clone = name == "aten::_lazy_clone"};
    for (size_t index = 0; const c10::Argument& argument : schema.arguments()) {
      const bool is_write = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
      traits.write_mask |= std::uint64_t{is_write} << std::min<size_t>(index++, 63);
    }
    if (std::ranges::any_of(kUndeclaredWriters, has_part)) traits.write_mask = ~std::uint64_t{0};

    const bool has_effect = traits.write_mask != 0 || std::ranges::any_of(results, has_tensors);
    if (!has_effect || name.ends_with("_like") || has_part("::new_") ||
        has_part("::_unsafe_view")) {
      traits.pattern = AccessPattern::kInPlace;
    } else if (has_part("foreach_") || (has_part("::_fused_") && name.ends_with('_'))) {
      traits.pattern = AccessPattern::kSinglePass;
    }
    return traits;
  }

 private:
  /// These update statistics, noise or a reserve in an argument that is not marked as written.
  static constexpr auto kUndeclaredWriters = std::to_array<std::string_view>(
      {"batch_norm", "instance_norm", "fake_quant", "rrelu", "cudnn_rnn"});

  static bool is_view(const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  }
  static bool has_tensors(const c10::Argument& result) {
    return result.type()->str().find("Tensor") != std::string::npos;
  }
};

}  // namespace spillway::adapter
