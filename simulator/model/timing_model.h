// The model of `--timing`: how long an operator or a copy takes on one device.
#pragma once

#include <algorithm>

#include "simulator/model/config.h"
#include "simulator/model/pcie_link.h"

namespace simulator {

/// What an operator or a copy needs of its device, given where its operands are.
struct ResourceUse {
  double flop_count = 0;
  std::uint64_t device_bytes = 0;
  Traffic pcie;
};

/// A device runs one kernel at a time, whatever its stream, in the order of submission.
class TimingModel {
 public:
  /// Returns the completion time of work that starts no earlier than `ready_time`.
  Duration schedule(const TimingProfile& profile, const ResourceUse& use, bool is_copy,
                    Duration ready_time, PcieLink& link) {
    const PcieRates rates{profile.pcie_bandwidth, profile.pcie_bandwidth};
    if (is_copy && use.pcie.to_device + use.pcie.to_host > 0) {
      // A copy engine runs it, so it overlaps with kernels.
      return link.schedule_transfer(use.pcie, rates, ready_time);
    }
    const Duration start = std::max(ready_time, kernel_idle_time_);
    const Duration duration =
        std::max(Duration(static_cast<Duration::rep>(use.flop_count / profile.flops_per_ns)),
                 compute_transfer_time(use.device_bytes, profile.memory_bandwidth));
    kernel_idle_time_ = kKernelOverhead +
                        std::max(start + duration, link.schedule_transfer(use.pcie, rates, start));
    return kernel_idle_time_;
  }

 private:
  static constexpr Duration kKernelOverhead = 2us;

  Duration kernel_idle_time_{};
};

}  // namespace simulator
