"""Measures the driver and PCIe costs that the simulator models, and Spillway's speed on a GPU.

`./dev gpu-check` runs each benchmark as `python -m calibration NAME`, with the GPU to itself.
"""

import json
from typing import Any

DEVICE_INFO = "device.info"
BENCHMARKS = {
    DEVICE_INFO: "driver:get_device_info",
    # `./dev simulate --costs` reads the findings under the names `costs.*`.
    "costs.by_handle_size": "driver_latency:time_calls_by_handle_size",
    "costs.other_calls": "driver_latency:time_other_calls",
    "costs.under_load": "driver_latency:time_calls_under_load",
    "costs.link": "driver_latency:measure_pcie_bandwidth",
    "concurrency.time_context_event_stall": "concurrency:time_context_event_stall",
    "concurrency.measure_pcie_contention": "concurrency:measure_pcie_contention",
    "mappings.handle_types": "mappings:time_handle_types",
    "mappings.full_gpu": "mappings:measure_full_gpu",
    "host_tensors.step_bandwidth": "host_tensors:measure_step_bandwidth",
    "timing.operators": "operators:time_operators",
    "timing.jobs": "operators:time_jobs",
    **{
        f"paging.{job}": f"paging:{job}"
        for job in (
            "7b-forward",
            "7b-lora",
            "7b-full",
            "7b-lora-no-checkpointing",
            "1b-no-checkpointing",
        )
    },
    "spill.step_time": "training:time_spilled_steps",
    "end_to_end.call_time": "training:time_allocator_calls",
    "end_to_end.training": "training:compare_training",
}
"""Each name in the report, and the `module:function` that returns its findings."""

FINDINGS_PREFIX = "findings: "


def parse_output(stdout: str) -> Any:
    """Return the findings in a benchmark's output, to which libraries may have added lines."""
    return json.loads(stdout.rpartition(FINDINGS_PREFIX)[2].partition("\n")[0])
