"""Times `flawline detect` and `yolo predict` as subprocesses."""

import itertools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flawline.common.sequences import subsample_evenly
from flawline.images import write_image
from flawline_bench.baselines.ultralytics.inputs import BenchmarkInputs
from flawline_bench.baselines.ultralytics.offline import prepare_offline_environment
from flawline_bench.harness.cache import get_or_build_directory
from flawline_bench.harness.subprocesses import ProcessRun, Program, create_detect_program, summarize_runs
from flawline_bench.harness.targets import Target
from flawline_train.data.dataset import Sample

AHF, AHF_EMPTY_CACHE = "flawline detect, ahf", "flawline detect, ahf, empty cache"
YOLO_DEFAULTS, YOLO_OPENVINO = "yolo predict, YOLOv8n, defaults", "yolo predict, YOLOv8n, OpenVINO, save=False"

MIN_TARGET_IMAGES = 1000  # with fewer, the baseline's start-up time would inflate the speedup

_DETECT_OPTIONS = "--device", "cpu", "--fit", "resize"


def benchmark_processes(inputs: BenchmarkInputs, image_count: int, start_count: int) -> dict[str, Any]:
    """Run each program `start_count` times on one image, then once on `image_count` images."""
    ahf_path, baseline = inputs.export_flawline_model("ahf").path, inputs.create_baseline("yolov8n")
    single_image, all_images = _prepare_jpegs(inputs.samples, 1), _prepare_jpegs(inputs.samples, image_count)
    runs: dict[str, list[ProcessRun]] = {name: [] for name in (AHF, AHF_EMPTY_CACHE, YOLO_DEFAULTS, YOLO_OPENVINO)}
    with tempfile.TemporaryDirectory() as temp_directory:

        def create_programs(source: Path) -> dict[str, Program]:
            project_option = f"project={temp_directory}"
            return {
                AHF: create_detect_program(ahf_path, source, *_DETECT_OPTIONS),
                YOLO_DEFAULTS: _create_yolo_program(baseline.export_checkpoint(), source, project_option),
                YOLO_OPENVINO: _create_yolo_program(baseline.export_openvino(), source, project_option, "save=False"),
            }

        create_programs(single_image)[AHF].time_process(1)  # fills the cache
        for index in range(start_count):
            empty_cache = Path(temp_directory, f"cache-{index}")
            cold_start = create_detect_program(ahf_path, single_image, *_DETECT_OPTIONS, cache=empty_cache)
            for name, program in (create_programs(single_image) | {AHF_EMPTY_CACHE: cold_start}).items():
                runs[name].append(program.time_process(1))
        programs = create_programs(all_images)
        bulk_rows = {name: summarize_runs([programs[name].time_process(image_count)]) for name in (AHF, YOLO_DEFAULTS)}
    startup_rows = {name: summarize_runs(runs[name]) for name in runs}
    return {
        "targets": [target.to_bench_json() for target in evaluate_targets(startup_rows, bulk_rows, image_count)],
        "size": inputs.size,
        "images": image_count,
        "starts": startup_rows,
        "folders": bulk_rows,
    }


def evaluate_targets(startup_rows: Mapping[str, Any], bulk_rows: Mapping[str, Any], image_count: int) -> list[Target]:
    def compute_ratio(metric: str) -> float:
        return min(startup_rows[name][metric] for name in (YOLO_DEFAULTS, YOLO_OPENVINO)) / startup_rows[AHF][metric]

    targets = [Target("Start to first result, against the quicker peer", 3, compute_ratio("first_result_s"))]
    if image_count >= MIN_TARGET_IMAGES:
        speedup = bulk_rows[YOLO_DEFAULTS]["seconds"] / bulk_rows[AHF]["seconds"]
        targets.insert(0, Target(f"ahf on {image_count:,} JPEGs, against yolo predict at its defaults", 2, speedup))
    if startup_rows[AHF]["peak_mb"]:
        targets.append(Target("Peak memory on one image, against the smaller peer", 3, compute_ratio("peak_mb")))
    return targets


def _create_yolo_program(model_path: Path, source: Path, *options: str) -> Program:
    return Program(
        "ultralytics.cfg:entrypoint",
        ["detect", "predict", f"model={model_path}", f"source={source}", "device=cpu", *options],
        "image ",
        prepare_offline_environment(),
    )


def _prepare_jpegs(samples: Sequence[Sample], image_count: int) -> Path:
    selected_samples = list(itertools.islice(itertools.cycle(subsample_evenly(samples, image_count)), image_count))

    def write_images(directory: Path) -> None:
        for index, sample in enumerate(selected_samples):
            write_image(directory / f"{index:05}.jpg", sample.read_pixels(8))

    cache_key = [(sample.path.resolve(), sample.path.stat().st_mtime) for sample in selected_samples]
    return get_or_build_directory("images", f"jpegs-{image_count}", cache_key, write_images)
