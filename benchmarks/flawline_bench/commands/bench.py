"""`flawline bench`: times a model on this machine, or flawline against baselines and the papers."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from flawline.bundles.bundle import DEFAULT_MODEL
from flawline.commands.options import JsonOption
from flawline.common.filesystem import write_file_atomically
from flawline.errors import ConfigError, require_extra
from flawline.imaging.geometry import parse_size
from flawline.imaging.windows import check_fit
from flawline_bench.harness.environment import describe_host
from flawline_bench.reporting.reports import format_json, read_report_as_markdown, run_benchmark, write_report
from flawline_bench.reporting.tables import replace_block
from flawline_bench.soak.overhead import measure_overhead
from flawline_bench.soak.runner import check_soak_report, run_soak
from flawline_train.commands.options import DataArgument, FitOption, SplitOption

SWIFT_MODEL = "magnetic-tile-swift"

OutputOption = Annotated[
    Path | None,
    typer.Option("--out", metavar="JSON", help="Write the report to this file, with its tables (.md) and plot (.png)."),
]
JsonOutputOption = Annotated[Path | None, typer.Option("--out", help="Also write the JSON report to this file.")]
SecondsOption = Annotated[float, typer.Option(min=0, help="Approximate timing duration, excluding warm-up.")]
SizeOption = Annotated[int, typer.Option(help="Edge length of the networks' square input, in pixels.")]
AhfOption = Annotated[str, typer.Option(metavar="MODEL", help="The flawline ahf model to time.")]
SwiftOption = Annotated[str, typer.Option(metavar="MODEL", help="The flawline swift model to time.")]
ModelArgument = Annotated[str, typer.Argument(help="A bundle, or the name of a bundled model.")]

app = typer.Typer(no_args_is_help=True, help="Time a model on this machine, or compare flawline with baselines.")


@app.command("model")
def run_model_command(
    models: Annotated[
        list[str] | None,
        typer.Argument(help="Bundles, checkpoints, ONNX files or bundled models.", show_default=DEFAULT_MODEL),
    ] = None,
    image_path: Annotated[
        Path | None, typer.Option("--images", help="An input image or directory.", show_default="the golden frames")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="A labeled dataset, to also measure and plot accuracy.")] = None,
    split: SplitOption = None,
    fit: FitOption = None,
    seconds: SecondsOption = 10,
    frames_per_pause: Annotated[int, typer.Option("--pauses", min=1, help="Frames timed per pause duration.")] = 3,
    output_path: OutputOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time your models on your images, on every available backend."""
    from flawline_bench.suites.user_models import benchmark_models, open_user_model, read_frames
    from flawline_train.evaluation.eval_dataset import load_eval_dataset

    def create_report() -> dict[str, Any]:
        eval_dataset = load_eval_dataset(data, split) if data else None
        bundles = {name: open_user_model(name, image_path, eval_dataset) for name in models or [DEFAULT_MODEL]}
        frames = read_frames(image_path, next(iter(bundles.values())))
        return benchmark_models(bundles, frames, seconds, frames_per_pause, fit, eval_dataset)  # type: ignore[arg-type]

    check_fit(fit)
    if split and not data:
        raise ConfigError(f"--split {split} requires a labeled dataset", hint="add --data")
    run_benchmark(create_report, output_path, as_json)


@app.command("peers")
def run_peers_command(
    data: DataArgument,
    split: SplitOption = None,
    size: SizeOption = 640,
    ahf: AhfOption = DEFAULT_MODEL,
    swift: SwiftOption = SWIFT_MODEL,
    seconds: SecondsOption = 30,
    with_accuracy: Annotated[bool, typer.Option("--accuracy", help="Also measure and plot flawline's mAP.")] = False,
    quote_path: Annotated[
        Path | None, typer.Option("--quote", metavar="TOML", help="A previous measurement of a baseline's accuracy.")
    ] = None,
    output_path: OutputOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time flawline and Ultralytics on OpenVINO, from frame to result."""
    parse_size(str(size))
    with require_extra("bench"):
        from flawline_bench.baselines.ultralytics.inputs import BenchmarkInputs
        from flawline_bench.baselines.ultralytics.latency import BASELINES, benchmark_latency
        from flawline_bench.suites.accuracy import read_quoted_accuracy
        from flawline_train.evaluation.eval_dataset import load_eval_dataset

    def create_report() -> dict[str, Any]:
        quote = read_quoted_accuracy(quote_path, list(BASELINES), size) if quote_path else None
        eval_dataset = load_eval_dataset(data, split) if with_accuracy else None
        return benchmark_latency(BenchmarkInputs(data, split, size, ahf=ahf, swift=swift), seconds, eval_dataset, quote)

    run_benchmark(create_report, output_path, as_json)


@app.command("detect")
def run_detect_command(
    data: DataArgument,
    split: SplitOption = None,
    size: SizeOption = 640,
    ahf: AhfOption = DEFAULT_MODEL,
    image_count: Annotated[int, typer.Option("--images", min=1, help="Number of JPEGs in the input directory.")] = 1000,
    start_count: Annotated[int, typer.Option("--starts", min=1, help="Single-image runs of each program.")] = 3,
    output_path: OutputOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure the run time and peak memory of `flawline detect` and `yolo predict` processes."""
    parse_size(str(size))
    with require_extra("bench"):
        from flawline_bench.baselines.ultralytics.inputs import BenchmarkInputs
        from flawline_bench.baselines.ultralytics.processes import benchmark_processes

    run_benchmark(
        lambda: benchmark_processes(BenchmarkInputs(data, split, size, ahf=ahf), image_count, start_count),
        output_path,
        as_json,
    )


@app.command("train")
def run_train_command(
    data: DataArgument,
    split: SplitOption = None,
    size: SizeOption = 384,
    batch_size: Annotated[int, typer.Option("--batch", min=2, help="Images per step.")] = 16,
    step_count: Annotated[int, typer.Option("--steps", min=1, help="Steps per epoch.")] = 4,
    epoch_count: Annotated[int, typer.Option("--epochs", min=1, help="Epochs timed per run, after one warm-up.")] = 3,
    round_count: Annotated[int, typer.Option("--rounds", min=1, help="Interleaved runs of each trainer.")] = 2,
    output_path: OutputOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time the flawline and Ultralytics trainers on the same YOLOv8n."""
    from flawline_bench.baselines.ultralytics.offline import import_ultralytics
    from flawline_bench.baselines.ultralytics.training import benchmark_training
    from flawline_train.data.loader import load_dataset

    parse_size(str(size))
    import_ultralytics()  # report a missing extra before training starts
    run_benchmark(
        lambda: benchmark_training(load_dataset(data, split), size, batch_size, step_count, epoch_count, round_count),
        output_path,
        as_json,
    )


@app.command("papers")
def run_papers_command(
    paper_name: Annotated[str | None, typer.Option("--only", metavar="ahf|fsnb", help="Time only this paper.")] = None,
    size: Annotated[int | None, typer.Option(help="Input edge length, in pixels.", show_default="each paper's")] = None,
    seconds: SecondsOption = 30,
    min_rounds: Annotated[int, typer.Option("--rounds", min=1, help="Minimum timed calls per network.")] = 5,
    output_path: OutputOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time the networks in the FPS columns of the AHF and FSNB papers, in PyTorch and deployed."""
    with require_extra("bench"):
        from flawline_bench.suites.papers import PAPERS, benchmark_paper
        from flawline_train.models.config import check_choice

    names = [check_choice("paper", paper_name, PAPERS)] if paper_name else list(PAPERS)
    if size is not None:
        parse_size(str(size))
    run_benchmark(
        lambda: {"papers": {name: benchmark_paper(PAPERS[name], size, seconds, min_rounds) for name in names}},
        output_path,
        as_json,
    )


@app.command("tables")
def run_tables_command(
    reports: Annotated[list[Path], typer.Argument(help="JSON files written by --out.")],
    document_path: Annotated[
        Path | None,
        typer.Option("--into", metavar="MD", help="Insert NAME.json between <!-- NAME --> and <!-- /NAME --> in MD."),
    ] = None,
) -> None:
    """Format saved reports as Markdown tables."""
    if document_path is None:
        print(*map(read_report_as_markdown, reports), sep="\n", end="")
        return
    document = document_path.read_bytes().decode(errors="surrogateescape")
    for path in reports:
        document = replace_block(document, path.stem, read_report_as_markdown(path))
    write_file_atomically(document_path, document.encode(errors="surrogateescape"))


@app.command("soak")
def run_soak_command(
    model: ModelArgument = DEFAULT_MODEL,
    part_count: Annotated[int, typer.Option("--parts", min=200)] = 100_000,
    deadline_ms: float = 250,
    device: str = "auto",
    seed: int = 0,
    output_path: JsonOutputOption = None,
) -> None:
    """Verify the station's verdicts under injected faults and overload. Exits non-zero if a check fails."""
    logging.getLogger("flawline").setLevel(logging.CRITICAL)  # all alarms are expected
    report = run_soak(model, part_count, deadline_ms, device, seed)
    _output_station_report(report, output_path)
    check_soak_report(report)


@app.command("overhead")
def run_overhead_command(
    model: ModelArgument = DEFAULT_MODEL,
    part_count: Annotated[int, typer.Option("--parts", min=2, help="Parts timed on the golden frames.")] = 1500,
    parts_per_pause: Annotated[int, typer.Option("--pauses", min=0, help="Parts timed per pause duration.")] = 10,
    device: str = "auto",
    output_path: JsonOutputOption = None,
) -> None:
    """Time the station, with records and metrics enabled, against the detector alone."""
    _output_station_report(measure_overhead(model, part_count, parts_per_pause, device), output_path)


def _output_station_report(report: dict[str, Any], output_path: Path | None) -> None:
    report = report | {"machine": describe_host()}
    print(format_json(report), end="")
    if output_path:
        write_report(report, output_path)
