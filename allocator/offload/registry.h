// The attributes of one GPU's blocks, and the guards that decide which of them may move.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "heap/heap_pair.h"
#include "offload/block_attributes.h"

namespace spillway {

/// What keeps a block at its address, as far as the heap knows.
enum class AddressHolder : std::uint8_t { kNone, kReader, kGraph, kOther };

/// Blocks that cannot move, by what holds their addresses.
struct ImmovableBytes {
  Bytes address_exposed;
  Bytes graph_referenced;
  /// Declined by the mover, or recorded on another stream.
  Bytes in_use;

  [[nodiscard]] Bytes get_total() const { return address_exposed + graph_referenced + in_use; }
  void add(AddressHolder holder, Bytes size);
  /// A sentence for each cause, each followed by a space.
  [[nodiscard]] std::string describe() const;
};

/// Any thread may call it. Its lock comes before both heaps'.
class OffloadRegistry {
 public:
  explicit OffloadRegistry(HeapPair& heaps) : heaps_(heaps) {}

  /// They last until the block is freed. Nothing overrides EvictionClass::kImmovable.
  void set_attributes(Address address, const BlockAttributes& attributes);
  /// For a block that `HeapPair::try_free` has declined.
  void free(Address address);

  /// No block that is live now may move until `remove_graph` gets the epoch that this returns.
  std::uint32_t add_graph();
  void remove_graph(std::uint32_t epoch);
  bool has_graphs();

  /// For a paged block. One with attributes is the program's to move.
  AddressHolder find_address_holder(Address address, bool ignores_address_reads);
  std::optional<MovableBlock> find_movable_block(Address address);
  /// In address order.
  std::vector<MovableBlock> get_movable_blocks();
  ImmovableBytes count_immovable_bytes();
  /// Gives the block's attributes to its copy at `target`, and frees it.
  void commit_move(const MovableBlock& block, Address target);

  /// The pager can move `paged_blocks`.
  void end_iteration(const std::set<Address>& paged_blocks = {});
  /// Host blocks that had outlived a whole iteration and could not move, when the last one ended.
  Bytes get_stuck_bytes();

  /// Throws std::logic_error unless exactly the flagged blocks have attributes.
  void validate();

 private:
  struct Entry {
    BlockAttributes attributes;
    /// Set by the block's first move.
    std::optional<RetirementId> retirement;
  };

  void set_flag(Address address);
  /// Once freed, the block is not reused before every stream has finished, if `is_shared`.
  void clear_flag_and_free(Address address, bool is_shared);
  [[nodiscard]] AddressHolder find_holder(const Span& block, bool ignores_address_reads) const
      SPILLWAY_REQUIRES(mutex_);
  std::optional<MovableBlock> check_guards(Address address) SPILLWAY_REQUIRES(mutex_);

  HeapPair& heaps_;
  Mutex mutex_;
  std::map<Address, Entry> entries_ SPILLWAY_GUARDED_BY(mutex_);
  std::set<std::uint32_t> graph_epochs_ SPILLWAY_GUARDED_BY(mutex_);
  std::uint32_t capture_epoch_ SPILLWAY_GUARDED_BY(mutex_) = 0;
  Bytes stuck_bytes_ SPILLWAY_GUARDED_BY(mutex_);
};

}  // namespace spillway
