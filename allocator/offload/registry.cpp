#include "offload/registry.h"

#include "base/check.h"
#include "base/format_bytes.h"

namespace spillway {

void ImmovableBytes::add(AddressHolder holder, Bytes size) {
  if (holder == AddressHolder::kGraph) {
    graph_referenced += size;
  } else {
    (holder == AddressHolder::kReader ? address_exposed : in_use) += size;
  }
}

std::string ImmovableBytes::describe() const {
  std::string causes;
  for (const auto& [size, cause] : {
           std::pair{address_exposed,
                     "its address was read, by data_ptr() or DLPack. If nothing keeps that "
                     "address, call spillway.mark_spillable, or name the optimizer's class in "
                     "SPILLWAY_CONF=movable:.."},
           std::pair{graph_referenced, "a CUDA graph may use it"},
           std::pair{in_use,
                     "it was given to record_stream or a collective, or C++ code, another stream "
                     "or another thread holds it"},
       }) {
    if (size > 0_B) causes += std::format("{} cannot move, because {}. ", size, cause);
  }
  return causes;
}

void OffloadRegistry::set_flag(Address address) {
  heaps_.with_block(address, [](BlockStore&, Span& block) { block.has_attributes = true; });
}

void OffloadRegistry::clear_flag_and_free(Address address, bool is_shared) {
  heaps_.with_block(address, [is_shared](BlockStore& blocks, Span& block) {
    block.has_attributes = false;
    if (is_shared) blocks.streams.record_all_streams(block);
  });
  heaps_.try_free(address);
}

void OffloadRegistry::set_attributes(Address address, const BlockAttributes& attributes) {
  const ScopedLock lock(mutex_);
  set_flag(address);
  BlockAttributes& stored = entries_.try_emplace(address, attributes).first->second.attributes;
  if (stored.eviction_class != EvictionClass::kImmovable) stored = attributes;
}

void OffloadRegistry::free(Address address) {
  const ScopedLock lock(mutex_);
  const auto entry = entries_.extract(address);
  if (!entry) throw InvalidPointerError(address);
  const std::optional<RetirementId> retirement = entry.mapped().retirement;
  if (retirement) {
    heaps_.device.with_pages([id = *retirement](PageTable& pages) { pages.end_retirement(id); });
  }
  // The program orders a free on the stream that allocated the tensor, which a move may change.
  clear_flag_and_free(address, retirement.has_value());
}

std::uint32_t OffloadRegistry::add_graph() {
  const ScopedLock lock(mutex_);
  const std::uint32_t epoch = ++capture_epoch_;
  heaps_.with_both([epoch](BlockStore& blocks) { blocks.capture_epoch = epoch; });
  graph_epochs_.insert(epoch);
  return epoch;
}

void OffloadRegistry::remove_graph(std::uint32_t epoch) {
  const ScopedLock lock(mutex_);
  graph_epochs_.erase(epoch);
}

bool OffloadRegistry::has_graphs() {
  const ScopedLock lock(mutex_);
  return !graph_epochs_.empty();
}

AddressHolder OffloadRegistry::find_holder(const Span& block, bool ignores_address_reads) const {
  if (!graph_epochs_.empty() && block.capture_epoch < *graph_epochs_.rbegin()) {
    return AddressHolder::kGraph;
  }
  if (block.address_exposed && !ignores_address_reads) return AddressHolder::kReader;
  // A stream that it was recorded on would not wait for the copy.
  return block.stream_use_count != 0 ? AddressHolder::kOther : AddressHolder::kNone;
}

AddressHolder OffloadRegistry::find_address_holder(Address address, bool ignores_address_reads) {
  const ScopedLock lock(mutex_);
  const Span block = heaps_.describe_block(address);
  return block.has_attributes ? AddressHolder::kOther : find_holder(block, ignores_address_reads);
}

std::optional<MovableBlock> OffloadRegistry::check_guards(Address address) {
  const auto entry = entries_.find(address);
  if (entry == entries_.end()) return std::nullopt;
  const BlockAttributes& attributes = entry->second.attributes;
  const Span block = heaps_.describe_block(address);
  if (attributes.eviction_class == EvictionClass::kImmovable ||
      find_holder(block, /*ignores_address_reads=*/true) != AddressHolder::kNone) {
    return std::nullopt;
  }
  return MovableBlock{.address = address,
                      .size = block.get_requested_size(),
                      .on_host = block.pool == Pool::kHost,
                      .attributes = attributes};
}

std::optional<MovableBlock> OffloadRegistry::find_movable_block(Address address) {
  const ScopedLock lock(mutex_);
  return check_guards(address);
}

std::vector<MovableBlock> OffloadRegistry::get_movable_blocks() {
  const ScopedLock lock(mutex_);
  std::vector<MovableBlock> blocks;
  for (const auto& [address, entry] : entries_) {
    if (const auto block = check_guards(address)) blocks.push_back(*block);
  }
  return blocks;
}

ImmovableBytes OffloadRegistry::count_immovable_bytes() {
  const ScopedLock lock(mutex_);
  ImmovableBytes bytes;
  for (const auto& [address, entry] : entries_) {
    const Span block = heaps_.describe_block(address);
    if (entry.attributes.eviction_class == EvictionClass::kImmovable || block.pool == Pool::kHost) {
      continue;
    }
    bytes.add(find_holder(block, /*ignores_address_reads=*/true), block.get_requested_size());
  }
  return bytes;
}

void OffloadRegistry::commit_move(const MovableBlock& block, Address target) {
  const ScopedLock lock(mutex_);
  std::optional<RetirementId> retirement = entries_.at(block.address).retirement;
  if (!retirement) {
    retirement = heaps_.device.with_pages([&block](PageTable& pages) {
      return pages.begin_retirement(block.on_host ? std::nullopt : std::optional(block.address));
    });
  }
  entries_.erase(block.address);
  set_flag(target);
  entries_.emplace(target, Entry{.attributes = block.attributes, .retirement = retirement});
  // The owner orders later uses, but any stream may still be reading the old block.
  clear_flag_and_free(block.address, true);
}

void OffloadRegistry::end_iteration(const std::set<Address>& paged_blocks) {
  const ScopedLock lock(mutex_);
  stuck_bytes_ = {};
  for (const Range block : heaps_.host.end_iteration()) {
    if (!paged_blocks.contains(block.begin) && !check_guards(block.begin))
      stuck_bytes_ += block.size;
  }
}

Bytes OffloadRegistry::get_stuck_bytes() {
  const ScopedLock lock(mutex_);
  return stuck_bytes_;
}

void OffloadRegistry::validate() {
  const ScopedLock lock(mutex_);
  std::size_t flagged_count = 0;
  heaps_.with_both([&](const BlockStore& blocks) {
    blocks.spans.visit_spans([&](const Span& span) {
      assume_held(mutex_);
      check_invariant(span.has_attributes == entries_.contains(span.begin),
                      "exactly the flagged blocks have attributes");
      if (span.has_attributes) ++flagged_count;
    });
  });
  check_invariant(flagged_count == entries_.size(), "no attributes outlive their block");
}

}  // namespace spillway
