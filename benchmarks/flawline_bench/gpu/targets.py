"""The GPU speed targets, evaluated on the step results."""

from collections.abc import Mapping

from flawline_bench.gpu.comparison import HOST_FRAME
from flawline_bench.gpu.runner import StepResult
from flawline_bench.harness.targets import Target

AHF_PAPER_FPS, FSNB_PAPER_FPS = 65.55, 74
TRTUTILS_LATENCY_MS = 0.58  # the end-to-end latency that trtutils reports for YOLOv10n on an RTX 5080

Measurement = tuple[float, str] | None  # a value and the runner or layer that it is from, if it was measured


def evaluate_targets(steps: Mapping[str, StepResult]) -> list[Target]:
    """Frame rates are those of flawline's fastest runner, on single host frames."""

    def find_max_fps(*step_names: str, is_flawline: bool = True) -> Measurement:
        runners = [item for name in step_names for item in steps.get(name, {}).get("contenders", {}).items()]
        rates = [(result[HOST_FRAME]["fps"], name) for name, result in runners if result.get("ours") is is_flawline]
        return max(rates, default=None)

    def compute_speedup(step_name: str) -> Measurement:
        flawline, baseline = find_max_fps(step_name), find_max_fps(step_name, is_flawline=False)
        return (round(flawline[0] / baseline[0], 2), flawline[1]) if flawline and baseline else None

    def find_min_layer_speedup(goal: int) -> Measurement:
        layers = steps.get("race", {}).get("layers", [])
        if not all(row["passed"] and row["speedup"] for row in layers):
            return None
        return min(((round(row["speedup"], 2), row["layer"]) for row in layers if row["target"] == goal), default=None)

    ahf_fps = find_max_fps("ahf", "torch.compile", "tensorrt-ahf")
    fsnb_fps, swift_fps = find_max_fps("fsnb", "tensorrt-fsnb"), find_max_fps("swift", "tensorrt-swift")
    rows = [
        ("the slowest shallow ADConv, times cuDNN", 2, find_min_layer_speedup(2)),
        ("the slowest deep ADConv, times cuDNN", 1, find_min_layer_speedup(1)),
        ("the slowest HAM, times cuDNN", 3, find_min_layer_speedup(3)),
        ("ahf at 1280, times torch.compile", 2, compute_speedup("torch.compile")),
        ("ahf at 1280, times Ultralytics' TensorRT FP16 predict", 2, compute_speedup("ultralytics")),
        ("ahf at 1280, FPS, for an H100", 1000, ahf_fps),
        ("ahf at 1280, FPS, for an RTX card: 10 times its paper", 10 * AHF_PAPER_FPS, ahf_fps),
        ("fsnb at 640, FPS, for an RTX card: 10 times its paper", 10 * FSNB_PAPER_FPS, fsnb_fps),
        ("swift at 640, FPS, for an RTX card: twice trtutils", 2e3 / TRTUTILS_LATENCY_MS, swift_fps),
    ]
    return [Target(name, goal, *measurement) if measurement else Target(name, goal) for name, goal, measurement in rows]
