"""`flawline data synth` and `flawline data simulate`."""

from itertools import chain, islice
from pathlib import Path
from typing import Annotated

import typer

from flawline.common.progress import track_progress
from flawline.images import write_image
from flawline_train.commands.options import BitDepthOption, DataArgument, GoodOption, PartsOption, SplitOption
from flawline_train.data.augmentation.simulation import write_simulated_dataset
from flawline_train.data.augmentation.synthesis import read_point_samples, read_real_images, synthesize_images
from flawline_train.data.dataset import Sample
from flawline_train.data.file_index import CONTACT_SHEET_NAME
from flawline_train.data.loader import load_dataset
from flawline_train.data.validation.contact_sheet import draw_contact_sheet
from flawline_train.data.yolo_writer import create_yolo_directory, write_yolo_image

SeedOption = Annotated[int, typer.Option(min=0, help="Random seed.")]


def synthesize_dataset(
    data: DataArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="New output directory.")],
    count: Annotated[int, typer.Option(min=1, help="Number of synthetic defective parts.")] = 400,
    points: Annotated[
        Path | None,
        typer.Option(metavar="CSV", help="Rows of path,x,y,class: extract defects at these points, not from boxes."),
    ] = None,
    split: SplitOption = None,
    good: GoodOption = None,
    parts: PartsOption = None,
    bit_depth: BitDepthOption = None,
    seed: SeedOption = 0,
) -> None:
    """Copy a dataset in YOLO format, add good training parts with pasted defects, and write a contact sheet."""
    dataset = load_dataset(data, split, good or (), parts, bit_depth)
    if points:
        source_samples, classes = read_point_samples(points, data if data.is_dir() else data.parent, dataset)
    else:
        source_samples, classes = [sample for sample in dataset.train if len(sample.boxes)], dataset.classes
    image_stream = synthesize_images(dataset, source_samples, seed)
    # Generate the first image eagerly, so that unsuitable data raises before any file is written.
    images = chain([next(image_stream)], islice(image_stream, count - 1))
    create_yolo_directory(out, classes)
    new_samples = []
    for index, image in enumerate(track_progress(images, "Blending", count)):
        path = write_yolo_image(out, "train", f"synthetic-{index:05}", image)
        new_samples.append(Sample(path, (image.pixels.shape[1], image.pixels.shape[0]), image.boxes, image.class_ids))
    for split_name, stem, image in track_progress(
        read_real_images(dataset), "Copying", len(dataset.train + dataset.val)
    ):
        write_yolo_image(out, split_name, stem, image)
    write_image(out / CONTACT_SHEET_NAME, draw_contact_sheet(new_samples, classes, dataset.bit_depth))
    print(out / CONTACT_SHEET_NAME)


def simulate_dataset(
    out: Annotated[Path, typer.Argument(metavar="DIR", help="New output directory.")],
    count: Annotated[int, typer.Option(min=10, help="Number of parts; two thirds are defective.")] = 300,
    seed: SeedOption = 0,
) -> None:
    """Write a YOLO dataset of simulated parts, for testing the training workflow."""
    write_simulated_dataset(out, count, seed)
    print(out)
