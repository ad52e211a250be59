"""Selects a report's most important result, and the recommended next step."""

from spillway._formatting import format_bytes, quote_for_shell
from spillway._report import call_sites
from spillway._report.device_report import DeviceReport

_RECORD_COMMAND = "spillway run --record DIR python train.py"
_MIN_REPORTED_WASTE = 0.03


def _describe_largest_site(report: DeviceReport) -> str:
    named_sites = [site for site in report.holding if site.where != call_sites.NO_STACK]
    return (
        f" {named_sites[0].where} holds {format_bytes(named_sites[0].bytes)}."
        if named_sites
        else ""
    )


def _summarize_oom(report: DeviceReport, replay_advice: str) -> tuple[str, str]:
    error = report.errors[-1]
    message = f"It ran out of memory, requesting {format_bytes(error.requested_bytes)}"
    message += f" at {error.where}" if error.where else ""
    available_bytes = error.device_free_bytes + (error.unused_bytes or 0)
    if (
        report.allocator != "spillway"
        and error.device_free_bytes < error.requested_bytes <= available_bytes
    ):
        unused = format_bytes(error.unused_bytes or 0)
        return (
            f"{message} while {unused} was reserved and unused: that is fragmentation.",
            replay_advice,
        )
    if error.requested_bytes > available_bytes:
        shortfall = format_bytes(error.requested_bytes - available_bytes)
        message += f", which was at least {shortfall} more than was available"
    if report.growing:
        leak = report.growing[0]
        message += f". {leak.where} keeps {format_bytes(leak.bytes)} more in each step."
        return message, "Free what that line allocates, or keep it on the CPU."
    message += "." + _describe_largest_site(report)
    if report.allocator == "spillway":
        return message, "Use a smaller batch, or SPILLWAY_CONF=spill:all to finish slowly."
    return message, "Let tensors spill to the host: spillway run python train.py"


def summarize(report: DeviceReport) -> tuple[str, str]:
    """Return the report's `verdict` and `next_step`."""
    replay_advice = f"See what Spillway would need: spillway replay {quote_for_shell(report.file)}"
    live, reserved = format_bytes(report.peak_live_bytes), format_bytes(report.peak_reserved_bytes)
    if report.errors:
        return _summarize_oom(report, replay_advice)
    if not report.events:
        message = "There is no history, so this is the final state: "
        message += f"{live} in use of {reserved} reserved."
        return message + _describe_largest_site(report), f"Record a history: {_RECORD_COMMAND}"
    if report.growing and report.growing[0].bytes * 10_000 > report.peak_live_bytes:
        leak = report.growing[0]
        message = (
            f"Memory is leaking: {leak.where} keeps {format_bytes(leak.bytes)} more in each step."
        )
        return message, "Free what that line allocates, or keep it on the CPU."
    if report.peak_host_bytes:
        spilled = format_bytes(report.peak_host_bytes)
        message = f"The GPU was too small: up to {spilled} spilled to the host."
        advice = "Spilling costs time, so if the job is too slow, use a smaller batch."
        return message + _describe_largest_site(report), advice
    waste = report.peak_reserved_bytes - report.peak_live_bytes
    if waste > _MIN_REPORTED_WASTE * report.peak_reserved_bytes and report.allocator != "spillway":
        message = (
            f"Fragmentation and caching cost {format_bytes(waste)}: {reserved} was reserved for "
            f"{live} of tensors, which is {waste / report.peak_reserved_bytes:.0%} wasted."
        )
        return message, replay_advice
    message = f"The memory is in use: {live} of tensors, in {reserved} reserved."
    message += _describe_largest_site(report)
    return message, "To reduce it, start with the lines that hold the most."
