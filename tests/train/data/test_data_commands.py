import shutil

from flawline.images import read_image
from flawline_train.data.loader import load_dataset
from support.datasets import generate_texture, read_labels, write_masks, write_test_file, write_voc, write_yolo

LABELS_BY_STEM = {f"p{index}": [("crack", (24, 16, 48, 32))] if index % 2 else [] for index in range(10)}


def test_check_reports_counts_and_diagnostics(tmp_path, cli):
    write_yolo(root := tmp_path / "set", LABELS_BY_STEM | {"speck": [("pit ø", (5, 5, 8, 8))]})
    shutil.copy(root / "images/p1.png", root / "images/p2.png")
    split = write_test_file(
        tmp_path / "s.csv",
        "speck.png,train\n" + "".join(f"p{index}.png,{'val' if index < 2 else 'train'}\n" for index in range(10)),
    )
    report = cli.get_json("data", "check", root, "--split", split, "--size", 96, "--sheet", tmp_path / "s.png")
    assert (report["images"], report["boxes"], report["leak"]) == (11, 6, 0.5)
    assert report["classes"] == {"crack": 5, "pit ø": 1}
    assert report["box_sizes"]["crack"] == [24, 24, 24]
    assert {diagnostic["kind"] for diagnostic in report["problems"]} == {
        "two-splits",
        "too-small",
        "leak",
        "rare-class",
    }
    assert (read_image(tmp_path / "s.png") == (0, 176, 255)).all(2).any()


def test_check_lists_every_error_and_fails(tmp_path, cli):
    write_yolo(tmp_path, LABELS_BY_STEM)
    write_test_file(tmp_path / "images/p0.png", b"")
    write_test_file(tmp_path / "labels/p1.txt", "\n0 1 2")
    exit_code, stdout, stderr = cli.run("data", "check", tmp_path)
    assert exit_code == 1
    assert "p0.png: empty" in stdout and "p1.txt:2: line has 3 fields" in stdout
    assert "2 error(s)" in stderr and stderr.count("\n") == 1


def test_check_prints_class_names_verbatim(tmp_path, cli):
    write_voc(tmp_path, {stem: [("[/b]:bug:", (1, 1, 30, 30))] for stem in "abc"})
    assert "[/b]:bug:" in cli.run("data", "check", tmp_path).stdout


def test_contact_sheet_never_overwrites_an_image(tmp_path, cli):
    write_yolo(tmp_path, LABELS_BY_STEM)
    assert cli.run("data", "check", tmp_path, "--sheet", tmp_path / "images/p0.png").exit_code == 1
    assert (read_image(tmp_path / "images/p0.png") == generate_texture("p0")).all()


def test_contact_sheet_never_overwrites_a_mask(tmp_path, cli):
    write_masks(tmp_path, LABELS_BY_STEM)
    original_bytes = (mask := tmp_path / "masks/p1.png").read_bytes()
    assert cli.run("data", "check", tmp_path, "--sheet", mask).exit_code == 1
    assert mask.read_bytes() == original_bytes
    assert [cli.run("data", "check", tmp_path, "--sheet", tmp_path / "sheet.png").exit_code for _ in range(2)] == [0, 0]


def test_check_accepts_only_supported_bit_depths(tmp_path, cli):
    write_yolo(tmp_path, LABELS_BY_STEM)
    assert cli.get_json("data", "check", tmp_path, "--bit-depth", 12)["bit_depth"] == 12
    assert "one of 8, 10, 12, 14, 16, got 24" in cli.get_error("data", "check", tmp_path, "--bit-depth", 24)


def test_split_includes_images_that_the_dataset_split_omits(tmp_path, cli):
    write_voc(root := tmp_path / "set", LABELS_BY_STEM)
    write_test_file(root / "ImageSets/Main/train.txt", "p1\np2")
    write_test_file(root / "ImageSets/Main/val.txt", "p3")
    assert cli.run("data", "split", root, "--out", split_csv := tmp_path / "new/split.csv").exit_code == 0
    assert len(split_csv.read_text("utf-8").splitlines()) == 1 + len(LABELS_BY_STEM)


def test_split_csv_round_trips_and_contains_no_formula(tmp_path, cli):
    write_voc(root := tmp_path / "set", LABELS_BY_STEM)
    for path in list(root.glob("*/*")):
        path.rename(root / f"={path.name}")
    assert cli.run("data", "split", root, "--out", split_csv := tmp_path / "split.csv").exit_code == 0
    assert not any(
        cell.startswith("=") for line in split_csv.read_text("utf-8").splitlines() for cell in line.split(",")
    )
    assert [sample.path for sample in load_dataset(root, split_csv, parts=split_csv).val] == [
        sample.path for sample in load_dataset(root).val
    ]
    assert "exists" in cli.get_error("data", "split", root, "--out", split_csv)


def test_scan_ignores_the_contact_sheet_from_synth(tmp_path, cli, simulated_data):
    assert cli.run("data", "synth", simulated_data, "--out", tmp_path, "--count", 3).exit_code == 0
    labels_by_stem, diagnostics = read_labels(tmp_path)
    assert (tmp_path / "sheet.png").exists()
    assert (len(labels_by_stem), diagnostics) == (153, [])


def test_check_reports_the_duplicates_in_neu_det(real_data, cli):
    report = cli.get_json("data", "check", real_data / "neu-det")
    assert (report["images"], report["left_out"], report["boxes"], report["channels"]) == (1800, 0, 4186, 1)
    diagnostic_keys = {(diagnostic["kind"], diagnostic["path"].rsplit("/")[-1]) for diagnostic in report["problems"]}
    assert {
        ("duplicate-box", f"{stem}.xml") for stem in ("crazing_120", "inclusion_62", "patches_198")
    } <= diagnostic_keys
    assert {("duplicate-image", "patches_101.jpg"), ("duplicate-image", "patches_105.jpg")} & diagnostic_keys


def test_check_defaults_to_the_training_input_size(tmp_path, cli):
    write_voc(tmp_path, {name: [("crack", (10, 10, 13, 13))] for name in "abcde"})
    for options, expected_count in [([], 5), (["--size", 640], 0)]:
        diagnostics = cli.get_json("data", "check", tmp_path, *options)["problems"]
        assert sum("at input size 96x64" in diagnostic["message"] for diagnostic in diagnostics) == expected_count
