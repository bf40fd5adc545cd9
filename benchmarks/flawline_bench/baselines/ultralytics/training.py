"""Times the flawline and Ultralytics trainers in subprocesses, on the same YOLOv8n, images and input size."""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from flawline.common.sequences import subsample_evenly
from flawline.errors import DataError
from flawline_bench.baselines.ultralytics import trainers
from flawline_bench.baselines.ultralytics.offline import prepare_offline_environment
from flawline_bench.harness.environment import count_usable_cores
from flawline_bench.harness.subprocesses import Program
from flawline_bench.harness.targets import Target
from flawline_train.data.dataset import Dataset
from flawline_train.data.labeled_image import read_labeled_image
from flawline_train.data.yolo_writer import create_yolo_directory, write_yolo_image

FULL_FRAME, DEFAULT_CROP = "flawline, crop = 1", "flawline, default crop"
YOLO_DEFAULTS, YOLO_TUNED = "Ultralytics, defaults", "Ultralytics, every core, images in memory"


def benchmark_training(
    dataset: Dataset, size: int, batch_size: int, step_count: int, epoch_count: int, round_count: int
) -> dict[str, Any]:
    """An epoch has `step_count` batches. Each run starts with one extra warm-up epoch, which is not reported."""
    if dataset.bit_depth != 8:
        raise DataError(f"Ultralytics does not support {dataset.bit_depth}-bit images", hint="use 8-bit data")
    with tempfile.TemporaryDirectory() as directory:
        yaml_path = _write_dataset(dataset, Path(directory), batch_size * step_count)
        settings = {"data": str(yaml_path), "size": size, "batch": batch_size, "epochs": epoch_count + 1}

        def create_program(function_name: str, **options: object) -> Program:
            return Program(
                f"{trainers.__name__}:{function_name}",
                [json.dumps(settings | options)],
                trainers.RESULT_PREFIX,
                prepare_offline_environment(),
            )

        programs = {
            FULL_FRAME: create_program("train_flawline", crop=1),
            YOLO_TUNED: create_program("train_ultralytics", threads=count_usable_cores()),
            DEFAULT_CROP: create_program("train_flawline"),
            YOLO_DEFAULTS: create_program("train_ultralytics", threads=None),
        }
        row_names = FULL_FRAME, DEFAULT_CROP, YOLO_DEFAULTS, YOLO_TUNED
        rows: dict[str, dict[str, Any]] = {name: {"epochs": []} for name in row_names}
        for name, program in [*programs.items()] * round_count:
            run = program.time_process(1)
            result = json.loads(run.result_lines[0].removeprefix(trainers.RESULT_PREFIX))
            rows[name]["epochs"] += [round(throughput, 2) for throughput in result.pop("throughputs")[1:]]
            rows[name] |= result | {"peak_mb": run.peak_mb and round(run.peak_mb)}
    for row in rows.values():
        row["images_per_second"] = round(statistics.median(row["epochs"]), 2)
    baseline_throughput = max(rows[name]["images_per_second"] for name in (YOLO_DEFAULTS, YOLO_TUNED))
    speedup = rows[FULL_FRAME]["images_per_second"] / baseline_throughput
    targets = [Target("Training at crop = 1, against the faster Ultralytics", 2, speedup).to_bench_json()]
    return {"targets": targets, "size": size, "batch": batch_size, "steps": step_count, "training": rows}


def _write_dataset(dataset: Dataset, directory: Path, image_count: int) -> Path:
    """Write only defective parts for training, so that both trainers see the same images in an epoch."""
    defective_samples = subsample_evenly([sample for sample in dataset.train if len(sample.boxes)], image_count)
    if len(defective_samples) < image_count:
        raise DataError(
            f"the training split has {len(defective_samples)} defective parts, but an epoch needs {image_count}",
            hint="reduce --steps",
        )
    create_yolo_directory(directory, dataset.classes)
    for split, samples in ("train", defective_samples), ("val", dataset.val[:2]):
        for index, sample in enumerate(samples):
            write_yolo_image(directory, split, f"{split}-{index}", read_labeled_image(sample, dataset))
    with (directory / "data.yaml").open("a") as yaml_file:
        yaml_file.write(f"channels: {dataset.channels}\n")
    return directory / "data.yaml"
