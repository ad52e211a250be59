#include "runtime/oom_report.h"

#include <algorithm>
#include <ranges>

#include "base/format_bytes.h"
#include "base/pool.h"

namespace spillway {
namespace {

constexpr std::size_t kMaxListedProcesses = 16;
constexpr Bytes kExabyte{std::uint64_t{1} << 60U};

/// The part of the GPU that is neither free nor PyTorch's.
struct ExternalUsage {
  Bytes all;
  /// Unknown if NVML does not report it, or if a container gives this process another PID.
  std::optional<Bytes> others;
};

ExternalUsage measure_external_usage(const OomReport& report) {
  ExternalUsage external{.all = report.get_external_bytes()};
  if (report.processes.size() == 1) external.others = 0_B;
  if (std::ranges::contains(report.processes, report.own_pid, &driver::GpuProcess::process)) {
    Bytes others;
    for (const driver::GpuProcess& gpu_process : report.processes) {
      if (gpu_process.process != report.own_pid) others += gpu_process.memory;
    }
    external.others = std::min(others, external.all);
  }
  return external;
}

std::string format_memory_breakdown(const OomReport& report, const ExternalUsage& external) {
  std::string text;
  const auto add_row = [&](Bytes size, std::string_view label) {
    if (size > 0_B) text += std::format("  {:>12}  {}\n", std::format("{}", size), label);
  };
  const MemoryBreakdown& breakdown = report.breakdown;
  const Bytes live = breakdown.live + breakdown.rounding;
  const Bytes state = std::min(report.context.optimizer_state, live);
  add_row(state, "optimizer state");
  add_row(live - state, state > 0_B ? "other live tensors" : "live tensors");
  add_row(breakdown.stranded, "stranded in partly used pages");
  add_row(breakdown.waiting, "freed, but waiting on streams");
  add_row(breakdown.idle, "idle");
  add_row(report.in_private_pools, "private pools (CUDA graphs, MemPool)");
  if (external.others) {
    add_row(external.all - *external.others,
            "this process outside PyTorch (CUDA itself, NCCL, cuBLAS)");
    add_row(*external.others, "other processes");
  } else {
    add_row(external.all, "outside PyTorch, in this process or others");
  }
  if (external.others != 0_B) {
    const auto is_another = [&](const driver::GpuProcess& it) {
      return it.process != report.own_pid;
    };
    std::size_t count = 0;
    for (const auto& [process, name, memory] : report.processes | std::views::filter(is_another)) {
      if (++count > kMaxListedProcesses) continue;
      text +=
          std::format("{:18}process {} ({:?}) holds {}\n", "", process, name.substr(0, 32), memory);
    }
    if (count > kMaxListedProcesses)
      text += std::format("{:18}and {} more\n", "", count - kMaxListedProcesses);
  }
  add_row(report.free, "free");
  return text;
}

struct Diagnosis {
  std::string cause;
  std::string next;
};

/// For a failure that is not caused by the program's own tensors.
std::optional<Diagnosis> diagnose_environment(const OomReport& report,
                                              const ExternalUsage& external) {
  const auto is_significant = [&](Bytes size, unsigned divisor) {
    return size >= report.shortfall && size > report.capacity / divisor;
  };
  if (report.timed_out) {
    return Diagnosis{
        std::format("other streams were still using freed memory after {}",
                    std::chrono::duration<double>(*report.timed_out)),
        "look for a rank that hangs; if the work is just that slow, set SPILLWAY_CONF=wait:10min"};
  }
  if (report.limit < report.capacity && report.free >= report.requested) {
    return Diagnosis{std::format("the memory fraction allows only {}", report.limit),
                     "raise the fraction, with torch.cuda.set_per_process_memory_fraction"};
  }
  if (external.others ? is_significant(*external.others, 10) : is_significant(external.all, 3)) {
    return Diagnosis{
        external.others
            ? std::format("other processes hold {} of this GPU", *external.others)
            : std::format("{} is not PyTorch's, and likely other processes'", external.all),
        "stop them or use another GPU. If they are this job's ranks, have each call "
        "torch.cuda.set_device before any other CUDA call"};
  }
  if (is_significant(report.in_private_pools, 3)) {
    return Diagnosis{
        std::format("private pools hold {}, which nothing else can use", report.in_private_pools),
        "delete the graphs and MemPools that are not in use, or let graphs share a pool"};
  }
  return std::nullopt;
}

std::string diagnose_program(const OomReport& report) {
  if (report.requested > report.capacity) return "this one tensor is larger than the whole GPU";
  if (report.denial.kind == SpillDenial::Kind::kIncurable) {
    return "the weights, the gradients and one batch's activations do not fit by themselves";
  }
  if (report.denial.kind == SpillDenial::Kind::kTooSlow) {
    return "the job computes too little for each byte that must cross PCIe";
  }
  if (report.denial.kind == SpillDenial::Kind::kImmovable) {
    return "the tensors that would have spilled must keep their addresses";
  }
  const TrainingPhase phase = report.context.phase;
  const bool is_huge = report.requested > report.capacity / 8;
  if (is_huge && (phase == TrainingPhase::kFirstUpdate || phase == TrainingPhase::kLaterUpdate)) {
    return "the optimizer's step needs one flat tensor of this size, beside the weights and "
           "gradients";
  }
  switch (phase) {
    case TrainingPhase::kFirstUpdate:
      return "the optimizer's first step makes its state and temporaries, which do not fit beside "
             "the weights and gradients";
    case TrainingPhase::kLaterUpdate:
      return "the temporaries of the optimizer's step do not fit beside its state";
    case TrainingPhase::kFirstIteration:
      return "the first batch's activations and gradients do not fit beside the weights";
    case TrainingPhase::kLaterIteration:
      return "earlier iterations finished, so this batch needs more than they did, or each keeps "
             "something";
    case TrainingPhase::kSaving:
      return "state_dict() is gathering or copying the weights on the GPU";
    case TrainingPhase::kNotTraining:
      break;
  }
  return "the live tensors fill the GPU";
}

std::string choose_advice(const OomReport& report) {
  if (report.requested > kMaxBlockSize) return "check the tensor's shape";
  const bool is_training = report.context.phase != TrainingPhase::kNotTraining;
  switch (report.denial.kind) {
    case SpillDenial::Kind::kSpillIsOff:
      if (is_training)
        return "remove spill:off from SPILLWAY_CONF, so that the excess goes to the host";
      [[fallthrough]];
    case SpillDenial::Kind::kNoModel:
      return "set SPILLWAY_CONF=spill:all, which lets any tensor spill, though slowly";
    case SpillDenial::Kind::kHost:
      if (report.requested > report.capacity) break;
      return "run `spillway doctor`, which says how to get more pinned host memory";
    case SpillDenial::Kind::kImmovable:
      return "release what holds them, as listed above, or use a smaller batch";
    case SpillDenial::Kind::kTooSlow:
      return "for activations, use checkpointing or a smaller batch; for weights, quantize them";
    case SpillDenial::Kind::kIncurable:
    case SpillDenial::Kind::kOther:
      break;
  }
  return "use a smaller batch. `spillway run --record DIR ...` shows which lines hold the memory";
}

}  // namespace

std::string format_oom_report(const OomReport& report) {
  if (report.requested >= kExabyte) {
    // The first two sentences are PyTorch's, which programs match.
    return "CUDA out of memory. Tried to allocate more than 1EB memory.\n"
           "Cause: a size has overflowed, or was negative.\nNext: check the tensor's shape.";
  }
  const ExternalUsage external = measure_external_usage(report);
  const auto [cause, next] =
      diagnose_environment(report, external)
          .value_or(Diagnosis{diagnose_program(report), choose_advice(report)});
  const std::string spilled =
      report.on_host > 0_B ? std::format("{} is on the host already. ", report.on_host) : "";
  // accelerate and Lightning recognise the first sentence.
  return std::format(
      "CUDA out of memory. Tried to allocate {}. GPU {} has a total capacity of {} of which {} is "
      "free. The request is {} short. The GPU holds:\n{}"
      "Spill: {}It cannot spill to the host, because {}.\nCause: {}.\nNext: {}.",
      report.requested, report.device, report.capacity, report.free, report.shortfall,
      format_memory_breakdown(report, external), spilled, report.denial.reason, cause, next);
}

}  // namespace spillway
