"""Fault checks on a backend's output, and its conversion to a `Result`."""

from flawline.imaging.frame_stats import FrameStats
from flawline.inference.backend import Job, Output
from flawline.manifest import FrameProfile, Manifest
from flawline.result import Result, Verdict
from flawline.tasks.detection.rules import RuleEvaluator
from flawline.tasks.detection.tile_merge import merge_windows


def build_result(job: Job, output: Output, manifest: Manifest, evaluate_rules: RuleEvaluator) -> Result:
    stats = output.stats
    if reason := _find_fault_reason(job, output, manifest):
        return Result.create_fault(reason, stats)
    for detections in output.detections:
        if len(detections.boxes) or detections.overflow:
            break
    else:
        return Result(Verdict.PASS, stats=stats)
    merged = merge_windows(job.windows, output.detections)
    if merged.overflow:
        verdict, reason = Verdict.FAULT, f"overflow: the frame has more detections than the {len(merged.boxes)} listed"
    else:
        reason = evaluate_rules(merged.boxes, merged.class_ids)
        verdict = Verdict.REJECT if reason else Verdict.PASS
    return Result(verdict, reason or "", merged.boxes, merged.scores, merged.class_ids, merged.overflow, stats)


def _find_fault_reason(job: Job, output: Output, manifest: Manifest) -> str | None:
    """Return the reason why the frame can't be inspected, or None if it can."""
    stats, format, profile = output.stats, job.frame.format, manifest.training_frames
    if stats.peak > 1:
        return (
            f"pixel value {round(stats.peak * format.full_scale)} is out of range for {format.bits} bits; "
            "check the camera's bit depth, or declare it with flawline.RawFrame"
        )
    hint = "check the lens, light, trigger and bit depth" if format.bits > 8 else "check the lens, light and trigger"
    if not stats.has_detail:
        return f"the frame is blank: no detail at {stats.brightness:.0%} brightness; {hint}"
    if _is_underexposed(stats, format.bits, profile):
        return f"the frame is underexposed, at {stats.brightness:.1%} brightness; {hint}"
    # Tiled frames are exempt, because most of one may be backlight.
    if profile and len(job.windows) == 1 and 1 - stats.brightness < (1 - profile.brightness[1]) / 4:
        return f"the frame is overexposed, at {stats.brightness:.1%} brightness; check the light and exposure"
    if not output.finite:
        return "the network output contains NaN or infinite values"
    return None


def _is_underexposed(stats: FrameStats, bit_depth: int, profile: FrameProfile | None) -> bool:
    """Detect a failed strobe, or 12-bit data read as 16-bit. The peak test exempts a lit part on a wide dark belt."""
    if profile is None:
        return bit_depth > 8 and stats.peak < 1 / 16
    min_brightness, max_brightness = profile.brightness
    return stats.brightness < min_brightness / 2 and stats.peak < max_brightness / 2
