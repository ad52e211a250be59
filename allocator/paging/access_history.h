// Records which operators use which buffers, and predicts the next uses by aligning the running
// operator with the corresponding one of an earlier iteration. Pure arithmetic.
#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "base/units.h"

namespace spillway {

/// The index of an operator among all that were recorded.
using Position = std::uint64_t;
inline constexpr Position kNever = std::numeric_limits<Position>::max();

/// What the history knows of one buffer.
struct BufferHistory {
  std::uint64_t id = 0;
  Bytes size;
  /// The number of operators that had been recorded when the buffer was added.
  Position birth = 0;
  /// Spread evenly over the buffers, in the order of their first uses.
  std::uint32_t priority = 0;
  std::optional<Position> last_write;
  /// An index among all recorded uses.
  std::optional<std::uint64_t> last_use;
  /// The earlier operator that corresponds to its next use, or kNever. Empty if unknown.
  std::optional<Position> next_use;
  /// Whether that next use is its free, which does not need the contents.
  bool is_freed_next = false;
  /// Whether the plan evicts it before its next use.
  bool is_eviction_planned = false;
};

/// It needs no marks between iterations. The *cursor* is the earlier operator that the last one
/// corresponds to, and the distance between the two is the period.
class AccessHistory {
 public:
  struct Input {
    BufferHistory* buffer;
    /// It increases within an operator.
    std::uint32_t argument;
    bool is_write;
    bool is_movable;
  };

  /// Returns whether the cursor jumped, so that earlier predictions need `update_prediction`.
  /// `demand` is the live bytes, wherever they are.
  bool record_operator(std::uint64_t signature, std::span<const Input> inputs, Bytes demand);
  /// Sets the prediction of each input of the last operator.
  void predict_inputs(std::span<const Input> inputs);
  void record_demand(Bytes demand);
  void record_free(const BufferHistory& buffer);
  /// Predicts from the buffer's own uses since the cursor, if it is that old.
  void update_prediction(BufferHistory& buffer) const;

  [[nodiscard]] Position get_end() const { return first_position_ + operators_.size(); }
  [[nodiscard]] std::optional<Position> get_cursor() const { return cursor_; }
  /// Zero if there is no cursor.
  [[nodiscard]] Position get_period() const { return cursor_ ? get_end() - 1 - *cursor_ : 0; }
  /// How far the demand will rise above its value before the last operator, up to `last`.
  [[nodiscard]] Bytes predict_growth(Position last) const;

  /// Whether the last operator has a counterpart that no plan covers.
  [[nodiscard]] bool needs_plan() const;
  /// Plans one period from the cursor, and sets `is_eviction_planned` of each of `idle_buffers`.
  void plan(std::span<BufferHistory* const> idle_buffers, Bytes capacity);

 private:
  struct Use {
    std::uint64_t buffer;
    Bytes size;
    Position position;
    std::optional<std::uint64_t> previous;
    /// The buffer's next use or its free, once that has happened.
    Position next = kNever;
    /// What was predicted for `next`.
    Position expected_next = kNever;
    std::uint32_t argument;
    std::uint32_t priority;
    bool is_movable;
    bool is_freed_next = false;
    bool is_eviction_planned = false;
  };

  struct Operator {
    std::uint64_t signature;
    std::uint64_t first_use;
    std::uint64_t end_use;
    Bytes initial_demand;
    /// Until the next operator.
    Bytes peak_demand;
  };

  [[nodiscard]] const Operator& get_operator(Position position) const {
    return operators_[position - first_position_];
  }
  auto& get_use(this auto& self, std::uint64_t index) {
    return self.uses_[index - self.first_use_];
  }
  /// Returns null if it has left the history.
  auto* find_use(this auto& self, std::optional<std::uint64_t> index) {
    return index && *index >= self.first_use_ ? &self.get_use(*index) : nullptr;
  }
  /// Calls `visit(input, use)` with the use of the same argument at `position`, or null.
  void visit_counterparts(Position position, std::span<const Input> inputs,
                          const auto& visit) const;
  [[nodiscard]] bool is_counterpart(Position position, std::uint64_t signature,
                                    std::span<const Input> inputs) const;
  [[nodiscard]] std::optional<Position> find_counterpart(std::uint64_t signature,
                                                         std::span<const Input> inputs) const;
  void discard_oldest();

  std::deque<Operator> operators_;
  Position first_position_ = 0;
  std::deque<Use> uses_;
  std::uint64_t first_use_ = 0;
  /// The peak demand of each chunk of operators, from `first_position_`.
  std::deque<Bytes> chunk_peaks_;

  std::uint32_t last_priority_ = 0;
  std::optional<Position> cursor_;
  /// Of the most recent operators in a row that had no counterpart.
  std::uint64_t miss_count_ = 0;
  Position planned_begin_ = 0;
  Position planned_end_ = 0;
};

}  // namespace spillway
