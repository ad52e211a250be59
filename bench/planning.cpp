// Times the pager's prediction and planning, for training steps of several lengths.
#include <benchmark/benchmark.h>

#include <array>
#include <ranges>

#include "paging/access_history.h"

namespace spillway {
namespace {

/// Each layer has a weight and an activation. The device holds a third of them.
class TrainingStep {
 public:
  explicit TrainingStep(std::int64_t operator_count)
      : layers_(static_cast<std::size_t>(operator_count) / 2) {
    for (auto& [weight, activation] : layers_) weight = create_buffer();
    run();
    run();
  }

  void run() {
    Bytes demand = kSize * layers_.size();
    for (auto& layer : layers_) {
      layer[1] = create_buffer();
      record_operator(0, layer, demand += kSize);
    }
    for (auto& layer : layers_ | std::views::reverse) {
      record_operator(1, layer, demand -= kSize);
      history_.record_free(layer[1]);
    }
  }

  void plan() { history_.plan({}, kSize * (2 * layers_.size() / 3)); }

 private:
  using Layer = std::array<BufferHistory, 2>;
  static constexpr Bytes kSize = 16_MiB;

  BufferHistory create_buffer() {
    return {.id = ++buffer_count_, .size = kSize, .birth = history_.get_end()};
  }

  void record_operator(std::uint64_t signature, Layer& layer, Bytes demand) {
    auto& [weight, activation] = layer;
    const auto inputs = std::to_array<AccessHistory::Input>(
        {{&weight, 0, false, true}, {&activation, 1, signature == 0, true}});
    history_.record_operator(signature, inputs, demand);
    history_.predict_inputs(inputs);
  }

  AccessHistory history_;
  std::vector<Layer> layers_;
  std::uint64_t buffer_count_ = 0;
};

void time_prediction(benchmark::State& state) {
  TrainingStep step(state.range());
  while (state.KeepRunning()) step.run();
}

void time_planning(benchmark::State& state) {
  TrainingStep step(state.range());
  while (state.KeepRunning()) step.plan();
}

BENCHMARK(time_prediction)->Arg(2'000)->Arg(20'000)->Arg(200'000)->Unit(benchmark::kMillisecond);
BENCHMARK(time_planning)->Arg(2'000)->Arg(20'000)->Arg(200'000)->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace spillway

BENCHMARK_MAIN();
