"""Runs every fenced block of the README and docs/ on simulated parts, or parses it if `SKIP_REASONS` matches it."""

import ast
import os
import re
import runpy
import shlex
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
import tomli
import typer

import flawline
from flawline.cli import load_command
from flawline.images import list_images, read_image, write_image
from flawline_train.data.augmentation.simulation import simulate_part

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in REPOSITORY_ROOT.glob("docs/*.md"))]
FENCED_BLOCK_PATTERN = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```")
TIMEOUT_SECONDS = 300

# Patterns of the snippets that are parsed but not run.
SKIP_REASONS = {
    r"pip install": "installs packages",
    r"make (demo|lint|test)": "installs packages, and CI already runs `make test`",
    r"make gpu-check": "needs a GPU; tests/benchmarks runs it on the emulated device",
    r"python -m flawline_bench\.kernels (check|sweep|race)": "needs a GPU",
    r"python -m flawline_bench\.kernels adopt": "rewrites a source file from GPU timings",
    r"python examples/simulated_line\.py$": "tests/runtime/line runs it",
    r"flawline bench (peers|detect|train|papers)": "takes minutes; tests/benchmarks runs it on small inputs",
    r"flawline bench soak": "fails under CPU load; tests/benchmarks runs a short soak test",
    r"flawline build .*--plugin-library": "needs TensorRT's headers; tests/kernels runs it if they are installed",
    r"cmake": "needs TensorRT's headers; `make test` runs it without them",
    r"torchrun": "needs four processes; tests/train runs it with two",
    r"trtexec": "needs a GPU",
    r"systemctl": "needs systemd and the installed unit",
    r"yolo export": "needs the user's weights; best.onnx in these tests is a real export of seeded weights",
    r'(?s).*device="cuda"': "needs a GPU",
    r"(?s).*detector\.lend": "needs a GPU and a camera",
}
# Options that shorten a command. They are appended, so they override the documented values. The first match applies.
OPTION_OVERRIDES = {
    "flawline data simulate new-parts": "--count 100",  # calibration needs 10 defective validation parts
    "flawline data simulate": "--count 30",
    "flawline data synth": "--count 4",
    "flawline train": "--epochs 1 --size 128 --init trained.safetensors",
    "flawline ablate": "--epochs 1 --size 32 --seeds 1",
    "flawline calibrate": "--max-escape 0.5",
    "flawline bench model": "--seconds 0 --pauses 1",
}


def read_repository_file(relative_path):
    return (REPOSITORY_ROOT / relative_path).read_text("utf-8")


def extract_snippets(page):
    """Yield (language, text) for each shell command, and for each fenced block in another language."""
    for language, text in FENCED_BLOCK_PATTERN.findall(read_repository_file(page)):
        if language != "sh":
            yield language, text
            continue
        for line in text.replace("\\\n", "").splitlines():
            commands = re.sub(r"(^|\s)#.*", "", line).split("&&")
            yield from (("sh", command.strip()) for command in commands if command.strip())


def is_skipped(text):
    return any(re.match(pattern, text) for pattern in SKIP_REASONS)


def list_runnable_snippets(page):
    return [(language, text) for language, text in extract_snippets(page) if language and not is_skipped(text)]


def resolve_subcommand(arguments):
    """Return the parser of `flawline ARGUMENTS`, and the arguments that follow the subcommand's name."""
    app, (name, *remaining_arguments) = typer.Typer(), arguments
    if isinstance(command := load_command(name), typer.Typer):
        group = typer.main.get_command(command)
        if not remaining_arguments:
            return group, []
        return group.commands[remaining_arguments[0]], remaining_arguments[1:]
    app.command()(command)
    return typer.main.get_command(app), remaining_arguments


def check_requirement(requirement):
    project = tomli.loads(read_repository_file("pyproject.toml"))["project"]
    match = re.fullmatch(r"(\.|flawline)(?:\[(.+)])?( @ git\+\S+)?", requirement)
    if match is None:
        assert requirement == f"{project['name']}-{project['version']}-py3-none-any.whl"
    else:
        assert bool(match[3]) == (match[1] == "flawline")  # the project is not on a package index
        assert set(re.findall(r"[\w-]+", match[2] or "")) <= project["optional-dependencies"].keys()


def parse_command(command):
    """Check a shell command against the parser or repository file that defines it, without running it."""
    match shlex.split(command.partition(" > ")[0]):
        case ["flawline", *arguments] | ["torchrun", _, _, "-m", "flawline", *arguments]:
            parser, remaining_arguments = resolve_subcommand(arguments)
            parser.make_context(command, remaining_arguments)
        case ["python", "-m", "flawline_bench.kernels", *arguments]:
            from flawline_bench.kernels.__main__ import _create_argument_parser

            _create_argument_parser().parse_args(arguments)
        case ["python", script, *_]:
            assert (REPOSITORY_ROOT / script).is_file()
        case ["pip", "install", requirement]:
            check_requirement(requirement)
        case ["make", target, *_]:
            assert re.search(rf"(?m)^{target}:", read_repository_file("Makefile"))
        case ["cmake", "-S", ".", "-B", "build", *definitions]:
            variable_names = set(re.findall(r"\$\{(\w+)}", read_repository_file("CMakeLists.txt")))
            for definition in definitions:
                assert definition.partition("=")[0] in [f"-D{name}" for name in variable_names]
        case ["cmake", "--build", build_directory]:
            assert build_directory == "build"
        case ["trtexec", plugin_option, "--loadEngine=ENGINE"]:
            targets = re.findall(r"add_library\((\w+) SHARED", read_repository_file("CMakeLists.txt"))
            assert plugin_option in [f"--dynamicPlugins=build/lib{target}.so" for target in targets]
        case ["systemctl", "reload", unit_name]:
            unit_path = REPOSITORY_ROOT / f"examples/{unit_name}.service"
            assert unit_path.is_file() and re.search(r"(?m)^ExecReload=", unit_path.read_text("utf-8"))
        case ["yolo", "export", model_option, "format=onnx"]:
            assert re.fullmatch(r"model=\w+\.pt", model_option)
        case _:
            raise AssertionError(f"parse_command has no case for `{command}`")


@pytest.mark.parametrize("page", PAGES)
def test_skipped_snippets_parse(page):
    for language, text in extract_snippets(page):
        assert language in ("sh", "python", "toml", ""), f"unsupported block language {language!r}"
        if not language:
            code_pattern = r"(?m)^(\$ )?(flawline|python|pip|make|import|from) "
            assert not re.search(code_pattern, text), f"code block has no language: {text}"
        elif is_skipped(text):
            parse_command(text) if language == "sh" else ast.parse(text)


@pytest.mark.parametrize(
    "command",
    [
        "unknown-program --flag",
        "cmake -S . -B build -DTENSORRT_DIR=/opt/TensorRT",
        "cmake --install build",
        "trtexec --dynamicPlugins=build/libunknown.so --loadEngine=ENGINE",
        "systemctl reload unknown-unit",
        "yolo export model=best.pt format=engine",
    ],
)
def test_invalid_command_fails_to_parse(command):
    with pytest.raises(AssertionError):
        parse_command(command)


@pytest.mark.parametrize("page", PAGES)
def test_inline_commands_and_options_exist(page):
    for inline_command in re.findall(r"`flawline (\w[^`]*)`", read_repository_file(page)):
        parser, arguments = resolve_subcommand(inline_command.split())
        option_names = {name for parameter in parser.params for name in parameter.opts}
        assert set(re.findall(r"--[\w-]+", " ".join(arguments))) <= option_names, inline_command


def test_skip_patterns_all_match_a_snippet():
    texts = [text for page in PAGES for _, text in extract_snippets(page)]
    assert [pattern for pattern in SKIP_REASONS if not any(re.match(pattern, text) for text in texts)] == []


def list_anchors(path):
    """Return the anchors that GitHub generates for the headings of a Markdown file."""
    headings = re.findall(r"(?m)^#+ (.+)", FENCED_BLOCK_PATTERN.sub("", path.read_text("utf-8")))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_resolve(page):
    page_path = REPOSITORY_ROOT / page
    for link in re.findall(r"]\((?!https?:)(\S+?)\)", FENCED_BLOCK_PATTERN.sub("", read_repository_file(page))):
        relative_path, _, anchor = link.partition("#")
        target_path = page_path.parent / relative_path if relative_path else page_path
        assert target_path.is_file(), link
        assert not anchor or anchor in list_anchors(target_path), link


@pytest.fixture(scope="module")
def api_generator():
    """The global names of docs/generate_api.py."""
    return runpy.run_path(str(REPOSITORY_ROOT / "docs/generate_api.py"))


def test_api_reference_is_current(api_generator):
    assert read_repository_file("docs/api.md") == api_generator["render_page"](), "run python docs/generate_api.py"


def test_docstring_sections_render_as_markdown(api_generator):
    docstring = """Summary.

    Args:
        frame: The first line,
            continued: here.
        **settings: Options.

    Returns:
        The result.
    """
    assert api_generator["render_docstring"](docstring) == (
        "Summary.\n\n**Arguments:**\n\n- `frame`: The first line, continued: here.\n- `**settings`: Options.\n\n"
        "**Returns:** The result."
    )


class SnippetRunner:
    """Runs snippets in the working directory, after creating any input files that earlier snippets did not."""

    def __init__(self, cli, dataset_directory, checkpoint_path, bundle_path):
        self.cli, self.dataset_directory = cli, dataset_directory
        self.frame = simulate_part(np.random.default_rng(1), 1).pixels
        paths_by_names = {
            "DATA my-parts neu-det": dataset_directory,
            "MODEL BUNDLE path/to/bundle new-bundle my.bundle a.bundle b.bundle": bundle_path,
            "runs/ahf runs/swift": checkpoint_path.parent,
            "trained.safetensors": checkpoint_path,
            "docs/benchmarks.md": REPOSITORY_ROOT / "docs/benchmarks.md",
        }
        self.source_paths = {name: path for names, path in paths_by_names.items() for name in names.split()}
        self.input_writers = {
            "frames": self.write_frames,
            "new-images": self.write_frames,
            "good-parts": lambda path: self.write_frames(path, defect_count=0),
            "part.png": lambda path: write_image(path, self.frame),
            "part.jpg": lambda path: write_image(path, self.frame),
            "rules.toml": lambda path: path.write_text("ignore = [[0, 0, 128, 2]]"),
            "split.csv": lambda path: self.write_split(path, stride=8),
            "neu-det-split.csv": self.write_split,
            "marks.csv": self.write_defect_points,
            "line.toml": self.write_line_config,
            "best.onnx": self.write_ultralytics_export,
        }

    def create_inputs(self, names):
        for name in (name.rstrip("/") for name in names):
            if name not in self.source_paths | self.input_writers or (path := Path(name)).exists():
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if source_path := self.source_paths.get(name):
                (shutil.copytree if source_path.is_dir() else shutil.copyfile)(source_path, path)
            else:
                self.input_writers[name](path)

    def write_frames(self, directory, defect_count=1):
        """Write 16 frames. Those with an odd index have `defect_count` defects, and the others have none."""
        directory.mkdir()
        generator = np.random.default_rng(2)
        for index in range(16):
            write_image(directory / f"{index}.png", simulate_part(generator, defect_count * (index % 2)).pixels)

    def write_split(self, path, stride=1):
        image_paths = list_images(self.dataset_directory / "images")[::stride]
        rows = [f"{image.relative_to(self.dataset_directory)},{image.parent.name}\n" for image in image_paths]
        path.write_text("".join(rows))

    def write_defect_points(self, path):
        label_paths = sorted(self.dataset_directory.glob("labels/train/*"))
        pit_labels = [label for label in label_paths if label.read_text().startswith("1 ")]
        points = [(label.stem, *np.loadtxt(label, ndmin=2)[0, 1:3] * 128) for label in pit_labels[:4]]
        path.write_text("".join(f"images/train/{stem}.png,{x:.0f},{y:.0f},pit\n" for stem, x, y in points))

    def write_line_config(self, path):
        """The source is a video file, so that `flawline line` exits after the last frame."""
        self.create_inputs(["MODEL", "frames"])
        video_writer = cv2.VideoWriter("parts.avi", cv2.VideoWriter.fourcc(*"MJPG"), 30, (128, 128), False)
        for image_path in list_images(Path("frames"))[:4]:
            video_writer.write(read_image(image_path))
        video_writer.release()
        path.write_text('model = "MODEL"\ndeadline_ms = 60000\nvideo.path = "parts.avi"\nrecords.folder = "records"')

    def write_ultralytics_export(self, path):
        if not find_spec("ultralytics"):
            pytest.skip("Ultralytics is not installed")
        from flawline_bench.baselines.ultralytics.networks import UltralyticsBaseline

        shutil.copyfile(
            UltralyticsBaseline("yolov8n", 64, [self.frame, self.frame[::-1]]).export_checkpoint().with_suffix(".onnx"),
            path,
        )

    def run_shell(self, command):
        if re.match(r"flawline build|python build_engine", command):
            pytest.importorskip("tensorrt_rtx")
        overrides = next((options for prefix, options in OPTION_OVERRIDES.items() if command.startswith(prefix)), "")
        tokens = shlex.split(f"{command} {overrides}")
        self.create_inputs(token for previous_token, token in pairwise(tokens) if previous_token != "--out")
        match [argument for token in tokens for argument in expand_braces(token)]:
            case ["flawline", "line", *_] as arguments:  # it changes the process's signal handlers and logging
                run_line_process("-m", *arguments)
            case ["python", script, *arguments] if script.startswith("examples/"):
                run_line_process(REPOSITORY_ROOT / script, *arguments)
            case ["flawline", *arguments] | ["python", "-m", "flawline", *arguments]:
                self.cli.get_stdout(*arguments)
            case ["python", "-m", module_name, *arguments]:
                run_as_main(runpy.run_module, module_name, arguments)
            case ["python", script, *arguments]:
                run_as_main(runpy.run_path, str(REPOSITORY_ROOT / script), arguments)
            case ["sqlite3", database_path, query]:
                with closing(sqlite3.connect(database_path)) as connection:
                    assert connection.execute(query).fetchall()
            case _:
                pytest.fail(f"run_shell has no case for `{command}`; add one, or add a pattern to SKIP_REASONS")

    def run_python(self, source):
        """Execute `source` with flawline's public names and the manual's placeholder variables defined."""
        self.create_inputs(re.findall(r'"(.*?)"', source))
        namespace = {name: getattr(flawline, name) for name in flawline.__all__}
        namespace |= {"frame": self.frame, "part_id": 1, "on_verdict": print, "buffer": bytes(3680 * 2048)}
        if source.startswith("detector("):
            namespace["detector"] = flawline.Detector("magnetic-tile-swift", fit="resize")
        exec(source, namespace)
        if "detector" in namespace:
            namespace["detector"].close()

    def run_toml(self, text):
        """Load `text` as a training recipe, a line configuration or verdict rules, depending on its keys."""
        from flawline_train.training.recipe import load_recipe

        (path := Path("block.toml")).write_text(text, "utf-8")
        settings = tomli.loads(text)
        if "epochs" in settings:
            assert load_recipe(str(path)).config
        elif "deadline_ms" in settings:  # --replay validates the configuration without opening its source or PLC
            self.cli.get_stdout("line", path, "--replay", settings["model"])
        else:
            flawline.Detector("magnetic-tile-swift", rules=path).close()


def expand_braces(token):
    """Apply shell brace expansion to `token`. Expanded paths are resolved against the repository root."""
    if not (match := re.fullmatch(r"(.*)\{(.*)\}(.*)", token)):
        return [token]
    return [str(REPOSITORY_ROOT / f"{match[1]}{name}{match[3]}") for name in match[2].split(",")]


def run_line_process(*arguments):
    """Run Python in a subprocess, and assert that it succeeds and prints verdicts or a non-empty replay summary."""
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, process.stderr
    assert re.search(r"pass|reject|of [1-9]\d* verdicts change", process.stdout), process.stdout


def run_as_main(runpy_function, target, arguments):
    """Run a module or script in this process, which avoids importing torch again for each command."""
    with mock.patch.object(sys, "argv", [target, *arguments]), pytest.raises(SystemExit) as exit_info:
        runpy_function(target, run_name="__main__")
    assert not exit_info.value.code


@pytest.fixture
def snippet_runner(cli, simulated_data, trained_checkpoint, trained_bundle, tmp_path, monkeypatch):
    """A `SnippetRunner` in an empty directory. The test fails if this process attempts a network connection."""
    monkeypatch.chdir(tmp_path)
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(socket.socket, "connect", side_effect=OSError) as mock_connect,
        mock.patch.object(socket, "getaddrinfo", side_effect=OSError) as mock_getaddrinfo,
    ):
        os.environ.pop("CI", None)  # some libraries disable their telemetry only if CI is set
        yield SnippetRunner(cli, simulated_data, trained_checkpoint, trained_bundle)
    assert not mock_connect.called and not mock_getaddrinfo.called


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in PAGES if list_runnable_snippets(page)])
def test_snippets_run_in_page_order(page, snippet_runner):
    runners = {"sh": snippet_runner.run_shell, "python": snippet_runner.run_python, "toml": snippet_runner.run_toml}
    for language, text in list_runnable_snippets(page):
        try:
            runners[language](text)
        except Exception as error:
            error.add_note(f"{page}: the failing snippet is:\n{text}")
            raise
