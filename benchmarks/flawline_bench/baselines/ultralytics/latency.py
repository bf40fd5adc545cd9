"""Frame-to-result latency of flawline and Ultralytics on the CPU, in one process."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from flawline.backends.factory import open_backend
from flawline.errors import ParityError
from flawline_bench.baselines.ultralytics.inputs import BenchmarkInputs
from flawline_bench.baselines.ultralytics.networks import UltralyticsBaseline, compute_class_logits
from flawline_bench.baselines.ultralytics.offline import import_ultralytics
from flawline_bench.baselines.ultralytics.runner import UltralyticsRunner
from flawline_bench.harness.runners import ProfiledRunner, Runner, check_logits
from flawline_bench.harness.targets import Target
from flawline_bench.suites.accuracy import QuotedAccuracy, measure_accuracy
from flawline_bench.suites.latency import describe_frames, measure_latency
from flawline_bench.suites.user_models import describe_model
from flawline_train.evaluation.eval_dataset import EvalDataset
from flawline_train.evaluation.evaluator import DetectorOptions

TARGET_INPUT_SIZE = 640
YOLOV8N, SAME_NETWORK = "Ultralytics YOLOv8n", "flawline on Ultralytics' YOLOv8n"
BASELINES = {
    YOLOV8N: ("yolov8n", False),
    "Ultralytics YOLOv8n INT8": ("yolov8n", True),
    "Ultralytics YOLO26n": ("yolo26n", False),
    "Ultralytics YOLO26n INT8": ("yolo26n", True),
}


def load_openvino_runner(baseline: UltralyticsBaseline, int8: bool) -> Runner:
    """Load `baseline` on OpenVINO, and check its parity with the PyTorch model."""
    model_path = baseline.export_openvino(int8)
    model = import_ultralytics().YOLO(model_path, task="detect")
    predict = partial(model.predict, imgsz=baseline.size, device="cpu", verbose=False)
    predict(baseline.frames[0])
    images, expected_logits = baseline.load_reference()
    try:
        check_logits(compute_class_logits(model, images), expected_logits, "int8" if int8 else "bf16")
    except ParityError as error:
        raise ParityError(f"the output differs from its PyTorch model: {error}", path=model_path) from error
    return UltralyticsRunner(predict, "OpenVINO")


def benchmark_latency(
    inputs: BenchmarkInputs,
    seconds: float,
    eval_dataset: EvalDataset | None = None,
    quote: QuotedAccuracy | None = None,
) -> dict[str, Any]:
    trained_bundles = {
        "swift INT8": inputs.export_flawline_model("swift", "int8"),
        "swift": inputs.export_flawline_model("swift"),
        "ahf": inputs.export_flawline_model("ahf"),
    }
    bundles = trained_bundles | {SAME_NETWORK: inputs.create_baseline("yolov8n").export_bundle()}
    runners: dict[str, Runner] = {}
    with ExitStack() as exit_stack:
        for name, bundle in bundles.items():
            runner = ProfiledRunner(open_backend(bundle, "cpu"), bundle.manifest, "resize")
            runners[name] = exit_stack.enter_context(closing(runner))
        for name, (network, int8) in BASELINES.items():
            runners[name] = load_openvino_runner(inputs.create_baseline(network), int8)
        rows = measure_latency(runners, inputs.frames, seconds, frames_per_pause=0)
    if eval_dataset:
        for name, bundle in trained_bundles.items():
            rows[name]["accuracy"] = measure_accuracy(bundle, eval_dataset, DetectorOptions("cpu", "resize"))
    if quote:
        rows[quote.contender]["accuracy"] = quote.model_dump(include={"map50", "map50_95", "method"})
    targets = evaluate_targets(rows) if inputs.size == TARGET_INPUT_SIZE else []
    return {
        "targets": [target.to_bench_json() for target in targets],
        "models": {name: describe_model(bundle) for name, bundle in bundles.items()},
        "frames": describe_frames(inputs.frames),
        "latency": rows,
    }


def evaluate_targets(rows: Mapping[str, Any]) -> list[Target]:
    p50_ms = {name: row["frame"]["p50_ms"] for name, row in rows.items()}
    baseline = min(BASELINES, key=p50_ms.__getitem__)
    stream_speedup = rows[SAME_NETWORK]["stream_fps"] / rows[YOLOV8N]["stream_fps"]
    return [
        Target(f"swift INT8 against the fastest peer, {baseline}", 4, p50_ms[baseline] / p50_ms["swift INT8"]),
        Target(f"swift against the fastest peer, {baseline}", 2, p50_ms[baseline] / p50_ms["swift"]),
        Target("The same YOLOv8n network, a frame", 1.15, p50_ms[YOLOV8N] / p50_ms[SAME_NETWORK]),
        Target("The same YOLOv8n network, in a stream", 1.25, stream_speedup),
        Target(f"ahf against {YOLOV8N}", 1, p50_ms[YOLOV8N] / p50_ms["ahf"]),
        Target("Our own code around ahf", 0.3, rows["ahf"]["stages_ms"]["outside"], unit=" ms", is_upper_bound=True),
    ]
