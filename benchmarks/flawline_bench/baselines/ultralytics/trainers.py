"""Subprocess entry points of the two trainers. Each imports only its own library, and uses mosaic in all epochs."""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

RESULT_PREFIX = "result: "


def train_flawline() -> None:
    from flawline_train.data.loader import load_dataset
    from flawline_train.training.recipe import Recipe
    from flawline_train.training.trainer import Trainer, select_mixed_precision

    settings = json.loads(sys.argv[1])
    dataset = load_dataset(Path(settings.pop("data")))
    trainer = Trainer(dataset, Recipe(model="yolov8n", calm_share=0, **settings), Path("run"))
    trainer.run_training()
    _print_result_and_exit(
        [row["images_per_second"] for row in trainer.history], select_mixed_precision().replace("no", "fp32")
    )


def train_ultralytics() -> None:
    """The `threads` setting also caches images. By default, Ultralytics leaves a core idle and rereads each image."""
    import ultralytics  # before torch, as in the `yolo` command

    # isort: split
    import torch

    settings, start_times, throughputs = json.loads(sys.argv[1]), [], []

    def start_epoch(_: Any) -> None:
        if settings["threads"]:
            torch.set_num_threads(settings["threads"])
        start_times.append(time.perf_counter())

    def end_epoch(trainer: Any) -> None:
        throughputs.append(len(trainer.train_loader.dataset) / (time.perf_counter() - start_times[-1]))
        if not math.isfinite(trainer.loss.item()):
            sys.exit("the Ultralytics training loss is not finite")
        if len(throughputs) == settings["epochs"]:
            _print_result_and_exit(throughputs, "bf16" if trainer.amp else "fp32")

    model: Any = ultralytics.YOLO("yolov8n.yaml")
    model.add_callback("on_train_epoch_start", start_epoch)
    model.add_callback("on_train_epoch_end", end_epoch)
    model.train(
        **{key: settings[key] for key in ("data", "batch", "epochs")},
        imgsz=settings["size"],
        cache="ram" if settings["threads"] else False,
        amp="bf16" if torch.cuda.is_available() else False,  # the FP16 check downloads a model
        close_mosaic=0,
        pretrained=False,
        val=False,
        save=False,
        plots=False,
        project=Path.cwd(),
    )


def _print_result_and_exit(throughputs: list[float], precision: str) -> None:
    import torch

    result = {"throughputs": throughputs, "precision": precision, "threads": torch.get_num_threads()}
    print(f"\n{RESULT_PREFIX}{json.dumps(result)}")
    sys.exit()
