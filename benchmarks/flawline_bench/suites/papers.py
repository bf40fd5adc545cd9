"""The FPS columns of the two papers, with the same networks timed locally in PyTorch and in flawline's runtime."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from flawline.backends.factory import open_backend
from flawline.bundles.bundle import Bundle
from flawline.common.progress import track_progress
from flawline.errors import FlawlineError, ModelError, require_extra
from flawline.imaging.frames import convert_to_network_input
from flawline_bench.baselines.ultralytics.networks import UltralyticsBaseline, build_untrained_network
from flawline_bench.gpu.targets import AHF_PAPER_FPS, FSNB_PAPER_FPS
from flawline_bench.harness.backends import ensure_engines
from flawline_bench.harness.cache import get_or_build_directory
from flawline_bench.harness.runners import ProfiledRunner
from flawline_bench.harness.seeded_models import CHANNEL_COUNT, CLASS_COUNT, create_seeded_model, generate_frame
from flawline_bench.harness.timing import Schedule, summarize_durations, time_interleaved
from flawline_export.bundling import BundleSource
from flawline_export.graph.torch_export import export_onnx_graph
from flawline_train.models import build_network, get_network_config


class PaperRow(NamedTuple):
    table: int
    label: str
    fps: float
    package: str | None  # provides the network
    network: str  # if `package` is None, the reason that the network is unavailable


@dataclass(frozen=True)
class Paper:
    gpu: str
    input_size: int
    rows: list[PaperRow]


PAPERS = {
    "ahf": Paper(
        "RTX A6000",
        1280,
        [
            PaperRow(2, "SSD", 52.51, "torchvision", "ssd300_vgg16"),
            PaperRow(2, "RT-DETR", 24.77, "ultralytics", "rtdetr-l"),
            PaperRow(2, "YOLOv5", 84.37, "ultralytics", "yolov5n"),
            PaperRow(2, "YOLOv8", 75.68, "ultralytics", "yolov8n"),
            PaperRow(2, "YOLOv11", 68.32, "ultralytics", "yolo11n"),
            PaperRow(2, "YOLOv12", 85.28, "ultralytics", "yolo12n"),
            PaperRow(2, "YOLOv8-AHF", AHF_PAPER_FPS, "flawline", "ahf"),
            PaperRow(3, "Baseline", 75.68, "flawline", "yolov8n"),
            PaperRow(3, "GSConv", 77.76, "flawline", "yolov8n+gsconv"),
            PaperRow(3, "SPDConv", 79.52, "flawline", "yolov8n+spdconv"),
            PaperRow(3, "DyConv", 81.60, "flawline", "yolov8n+dyconv"),
            PaperRow(3, "ODConv", 37.44, "flawline", "yolov8n+odconv"),
            PaperRow(3, "ADConv", 68.31, "flawline", "yolov8n+adconv"),
        ],
    ),
    "fsnb": Paper(
        "RTX 4090",
        640,  # the paper does not state the size
        [
            PaperRow(3, "YOLOv8", 65, "flawline", "yolov8s"),
            PaperRow(3, "+F", 76, "flawline", "yolov8s+f"),
            PaperRow(3, "+FS", 73, "flawline", "yolov8s+fs"),
            PaperRow(3, "+FSB", 71, "flawline", "yolov8s+fsb"),
            PaperRow(3, "+FSBN", FSNB_PAPER_FPS, "flawline", "fsnb"),
            PaperRow(4, "Faster R-CNN", 5, "torchvision", "fasterrcnn_resnet50_fpn"),
            PaperRow(4, "CenterNet", 28, None, "neither torchvision nor Ultralytics has it"),
            PaperRow(4, "YOLOv4", 40, None, "it is written for Darknet; neither torchvision nor Ultralytics has it"),
            PaperRow(4, "YOLOv5", 56, "ultralytics", "yolov5s"),
            PaperRow(4, "FSNB-YOLOv8", FSNB_PAPER_FPS, "flawline", "fsnb"),
        ],
    ),
}


def benchmark_paper(paper: Paper, size: int | None, seconds: float, min_rounds: int) -> dict[str, Any]:
    """Time each network of `paper`. The output check serves as warm-up, except on a GPU, whose clock ramps slowly."""
    device, size = "cuda" if torch.cuda.is_available() else "cpu", size or paper.input_size
    frame = generate_frame(size, 0)
    images = torch.from_numpy(convert_to_network_input(frame, 255))[None].to(device, memory_format=torch.channels_last)
    results: dict[tuple[str, str], dict[str, Any]] = {
        (row.package, row.network): {} for row in paper.rows if row.package
    }
    calls: dict[tuple[tuple[str, str], str], Callable[[], object]] = {}
    with ExitStack() as exit_stack:
        for key, result in track_progress(results.items(), "Loading the networks"):
            network: Any = _build_torch_network(*key, size)
            network.to(device, memory_format=torch.channels_last)
            result["parameters"] = sum(parameter.numel() for parameter in network.parameters())
            if not all(output.isfinite().all() for output in _run_network(network, images)):
                raise ModelError(f"cannot time {key[1]}: its PyTorch output contains NaN or infinite values")
            calls[key, "pytorch"] = partial(_run_network, network, images)
            try:
                bundle = _export_bundle(*key, size)
                backend = open_backend(ensure_engines(bundle) if device == "cuda" else bundle, device)
                runner = exit_stack.enter_context(closing(ProfiledRunner(backend, bundle.manifest)))
                runner(frame)
                calls[key, "deployed"], result["backend"] = partial(runner, frame), runner.backend
            except FlawlineError as error:
                result["why_not"] = str(error)
        # No progress bar: its thread would affect the timings.
        print(f"Timing {len(results)} networks for {seconds:g} s and at least {min_rounds} round(s)", file=sys.stderr)
        schedule = Schedule(seconds, min_rounds, warmup_rounds=3 * (device == "cuda"))
        for (key, mode), durations in time_interleaved(calls, schedule).items():
            results[key][mode] = summarize_durations(durations)

    def get_result(row: PaperRow) -> dict[str, Any]:
        if row.package is None:
            return {"why_not": row.network}
        return {"network": f"{row.package} {row.network}", **results[row.package, row.network]}

    rows = [{"table": row.table, "label": row.label, "paper_fps": row.fps, **get_result(row)} for row in paper.rows]
    return {"gpu": paper.gpu, "size": size, "device": device, "rows": rows}


def _export_bundle(package: str, name: str, size: int) -> Bundle:
    if package == "torchvision" or name.startswith("rtdetr"):
        raise ModelError("flawline deploys only YOLO heads")
    if package == "ultralytics":
        return UltralyticsBaseline(name, size, [generate_frame(size, seed) for seed in range(2)]).export_bundle()

    def write_bundle(directory: Path) -> None:
        model = create_seeded_model(name, size)
        BundleSource(export_onnx_graph(model.network, CHANNEL_COUNT), model.manifest, model.golden.frames).write_bundle(
            directory
        )

    cache_key = [get_network_config(name), metadata.version("flawline")]
    return Bundle.open_directory(get_or_build_directory("papers", f"{name}-{size}", cache_key, write_bundle))


def _build_torch_network(package: str, name: str, size: int) -> nn.Module:
    if package == "flawline":
        return build_network(get_network_config(name), CLASS_COUNT, CHANNEL_COUNT).build_fused_copy()
    if package == "ultralytics":
        return build_untrained_network(name).eval().fuse(verbose=False)
    with require_extra("bench"):
        from torchvision.models import get_model

    torch.manual_seed(0)
    options = {"score_thresh": 0.25} if "ssd" in name else {"box_score_thresh": 0.25, "min_size": size}
    return get_model(name, weights=None, weights_backbone=None, num_classes=CLASS_COUNT + 1, **options).eval()


@torch.inference_mode()
def _run_network(network: nn.Module, images: torch.Tensor) -> list[torch.Tensor]:
    outputs = network(images)
    if images.is_cuda:
        torch.cuda.synchronize()
    return [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor)]
