"""`flawline eval` and `flawline calibrate`, on a trained model."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

from flawline import Detector, read_image
from flawline.bundles.bundle import Bundle
from flawline_train.data.augmentation.simulation import write_simulated_dataset
from flawline_train.data.training_digests import add_training_digests
from flawline_train.data.validation.scan import compute_pixel_digest, scan_dataset
from flawline_train.evaluation import calibration
from flawline_train.evaluation.binomial_bounds import PartRate, compute_upper_bound
from support.datasets import generate_texture, write_test_file


@pytest.fixture
def bundle(trained_bundle, tmp_path):
    return Bundle.open_directory(trained_bundle).copy_to_directory(tmp_path / "bundle").path


@pytest.fixture
def dataset_path(tmp_path):
    """20 defective and 10 good parts that the model was not trained on, with no split."""
    write_simulated_dataset(root := tmp_path / "parts", 30, seed=7)
    for path in list(root.glob("*/*/*")):
        path.rename(path.parent.parent / path.name)
    write_test_file(root / "data.yaml", "names: [scratch, pit, stain]")
    return root


def measure_detector_rates(bundle, dataset_path, rules=None):
    images = sorted(dataset_path.glob("images/*.png"))
    with Detector(bundle, rules=rules) as detector:
        passed = np.array([detector(read_image(path)).verdict == "pass" for path in images])
    defective = np.array([bool((dataset_path / "labels" / f"{path.stem}.txt").read_text()) for path in images])
    return passed[defective].mean(), (~passed[~defective]).mean()


def test_eval_runs_without_torch(trained_bundle, simulated_data):
    program = "import sys; sys.modules['torch'] = None; from flawline.cli import main; main()"
    command = [sys.executable, "-c", program, "eval", trained_bundle, simulated_data, "--json"]
    scores = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert min(scores[key] for key in ("map50", "precision", "recall", "f1")) > 0.8 > scores["escape_rate"]
    assert (scores["images"], list(scores["per_class"])) == (30, ["scratch", "pit", "stain"])


@pytest.mark.parametrize("rules", ["", "[classes.pit]\nmin_size_px = 99\n[classes.stain]\nallowed = 1"])
def test_eval_rates_match_detector_verdicts(cli, bundle, dataset_path, tmp_path, rules):
    Bundle.open_directory(bundle).save_thresholds([0.99, 0.01, 0.3])
    write_test_file(dataset_path / "images/part-00000.png", np.zeros((128, 128), np.uint8))
    path = write_test_file(tmp_path / "rules.toml", rules)
    scores = cli.get_json("eval", bundle, dataset_path, "--side", "all", *(["--rules", path] if rules else []))
    assert (scores["escape_rate"], scores["overkill_rate"]) == measure_detector_rates(bundle, dataset_path, path)
    assert scores["faults"] == 1
    assert scores["overkill_rate"] >= 0.1 and scores["escape_rate"] > 0


def test_classes_are_matched_by_name(cli, bundle, dataset_path):
    expected = cli.get_json("eval", bundle, dataset_path, "--side", "all")
    (dataset_path / "data.yaml").unlink()
    assert cli.get_json("eval", bundle, dataset_path, "--side", "all") == expected
    for path in dataset_path.glob("labels/*.txt"):
        write_test_file(path, "".join(f"{2 - int(line[0])}{line[1:]}\n" for line in path.read_text().splitlines()))
    write_test_file(dataset_path / "classes.txt", "STAIN\nPit\nscratch")
    assert cli.get_json("eval", bundle, dataset_path, "--side", "all") == expected
    write_test_file(dataset_path / "classes.txt", "x\ny\nz")
    assert "the model has no class 'x', 'y', 'z'" in cli.get_error("eval", bundle, dataset_path, "--side", "all")


def test_report_is_self_contained_and_escapes_names(cli, bundle, dataset_path, tmp_path):
    name = "<i id=x>$a_b$ & 缺陷"
    write_test_file(dataset_path / "data.yaml", json.dumps({"names": ["scratch", "pit", name]}))
    write_test_file(dataset_path / "images/'a' onload=x &amp;.png", np.zeros((128, 128), np.uint8))
    write_test_file(dataset_path / "labels/'a' onload=x &amp;.txt", "")
    scores = cli.get_json(
        "eval", bundle, dataset_path, "--side", "all", "--report", report_path := tmp_path / "new/report.html"
    )
    assert scores["per_class"][name]["recall"] == 0 < scores["per_class"][name]["boxes"]
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed(report_path.read_text("utf-8"))
    assert {name, "images/'a' onload=x &amp;.png", "Fault", "Missed, but not passed"} <= set(texts)
    assert not any(tag == "script" or attributes.keys() & {"id", "onload", "href"} for tag, attributes in tags)
    assert {attributes["src"][:15] for _, attributes in tags if "src" in attributes} == {"data:image/jpeg"}
    assert sum(tag == "polyline" for tag, _ in tags) == 4


def test_calibration_is_stored_and_used_by_detector(cli, bundle, dataset_path):
    Bundle.open_directory(bundle).save_thresholds([0.99, 0.99, 0.002])
    report = cli.get_json("calibrate", bundle, dataset_path, "--side", "all", "--max-escape", "15%")
    assert (report["supported"], report["escapes"]["parts"], report["escapes"]["bound"] <= 0.15) == (True, 20, True)
    assert Bundle.open_directory(bundle).manifest.thresholds == list(report["thresholds"].values())
    assert measure_detector_rates(bundle, dataset_path) == (0, report["overkill_rate"])
    assert report["overkill_rate"] <= 0.1


def test_unsupported_claim_fails_and_stores_nothing(bundle, dataset_path, cli):
    original_manifest = (bundle / "manifest.json").read_bytes()
    result = cli.run("calibrate", bundle, dataset_path, "--side", "all", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["bundle"], report["bad_parts_needed"]) == (1, None, 299)
    assert "nothing is stored" in result.stderr
    assert (bundle / "manifest.json").read_bytes() == original_manifest


def test_threshold_of_unlabeled_class_is_not_raised(cli, bundle, dataset_path):
    for path in dataset_path.glob("labels/*.txt"):
        write_test_file(path, "".join(f"{line}\n" for line in path.read_text().splitlines() if line[0] != "2"))
    Bundle.open_directory(bundle).save_thresholds([0.15, 0.15, 0.0011])
    report = cli.get_json("calibrate", bundle, dataset_path, "--side", "all", "--unproven")
    assert report["thresholds"]["stain"] <= 0.0011


def test_golden_frame_in_dataset_invalidates_claim(cli, bundle, dataset_path):
    write_test_file(dataset_path / "images/part-00000.png", Bundle.open_directory(bundle).golden().frames[1])
    report = cli.get_json("calibrate", bundle, dataset_path, "--side", "all", "--max-escape", "15%", "--unproven")
    assert not report["supported"] and "was trained on some of these parts" in report["notes"][0]


@pytest.mark.parametrize(
    ("training_indices", "unrelated_count", "supported"),
    [([1], 0, True), ([1, 2], 0, False), ([0], 0, False), ([1, 2], 600, False)],
    ids=["1 of 20 defective", "2 of 20 defective", "1 of 10 good", "2 of 20 defective, among many"],
)
def test_training_digests_detect_overlap_without_golden_frames(
    cli, bundle, dataset_path, training_indices, unrelated_count, supported
):
    scan, original_bundle = scan_dataset(dataset_path), Bundle.open_directory(bundle)
    samples = scan.build_samples(scan.get_usable_records())
    unrelated_samples = [
        replace(samples[0], digest=compute_pixel_digest(generate_texture(index))) for index in range(unrelated_count)
    ]
    profile = add_training_digests(
        original_bundle.manifest.training_frames, [samples[index] for index in training_indices] + unrelated_samples
    )
    manifest = original_bundle.manifest.model_copy(update={"training_frames": profile})
    Bundle.write_directory(bundle, original_bundle.read_verified_file(), manifest, original_bundle.golden().frames)
    report = cli.get_json("calibrate", bundle, dataset_path, "--side", "all", "--max-escape", "30%", "--unproven")
    assert report["supported"] == supported
    assert any("was trained on" in note for note in report["notes"]) != supported


def test_other_calibrated_model_is_not_overwritten(cli, bundle, dataset_path, tmp_path, pytestconfig):
    other_bundle = Bundle.open_directory(pytestconfig.rootpath / "tests/formats/1/bundle").copy_to_directory(
        tmp_path / "other"
    )
    other_bundle = other_bundle.save_thresholds(other_bundle.manifest.thresholds, {"supported": True})
    assert "a different calibrated model" in cli.get_error(
        "calibrate", bundle, dataset_path, "--side", "all", "--unproven", "--out", other_bundle.path
    )
    assert Bundle.open_directory(other_bundle.path) == other_bundle


def test_bounds_round_up_and_low_confidence_is_an_error(cli, bundle, dataset_path):
    assert [PartRate(0, 1, 0, bound).bound_percentage for bound in (0.01004, 1e-5)] == ["1.01%", "0.01%"]
    assert "--confidence must be at least 0.5, got 0.05" in cli.get_error(
        "calibrate", bundle, dataset_path, "--confidence", 0.05
    )


def test_duplicate_images_count_as_one_part(cli, bundle, dataset_path, tmp_path):
    for path in list(dataset_path.glob("*/part-*")):
        shutil.copy(path, path.with_stem(f"{path.stem}-again"))
    original_manifest = (bundle / "manifest.json").read_bytes()
    options = ["--side", "all", "--max-escape", 0.1, "--unproven", "--out", tmp_path / "copy"]
    report = cli.get_json("calibrate", bundle, dataset_path, *options)
    assert (report["images"], report["escapes"]["parts"], report["supported"]) == (60, 20, False)
    assert "requires 29 distinct parts" in report["notes"][0]
    assert (bundle / "manifest.json").read_bytes() == original_manifest
    assert Bundle.open_directory(tmp_path / "copy").contents.calibration["bad_parts_needed"] == 29


def test_training_split_leak_invalidates_claim(cli, bundle, simulated_data):
    report = cli.get_json("calibrate", bundle, simulated_data, "--side", "all", "--max-escape", 0.2, "--unproven")
    assert not report["supported"]
    assert "80% of the images show a part that is in the training split" in report["notes"][0]


@pytest.mark.parametrize(
    ("kept_indices", "exit_code", "message"),
    [
        (range(0, 30, 3), 1, "split 'all' has 0 defective part(s), too few to estimate escapes"),
        (range(5), 1, "split 'all' has 3 defective part(s), too few to estimate escapes"),
        ([index for index in range(30) if index % 3], 0, "overkill cannot be estimated"),
    ],
)
def test_calibration_reports_rates_it_cannot_estimate(cli, bundle, dataset_path, kept_indices, exit_code, message):
    for path in list(dataset_path.glob("*/part-*")):
        if int(path.stem[-2:]) not in kept_indices:
            path.unlink()
    original_thresholds = Bundle.open_directory(bundle).manifest.thresholds
    result = cli.run("calibrate", bundle, dataset_path, "--side", "all", "--unproven", "--json")
    assert result.exit_code == exit_code
    assert message in (result.stderr if exit_code else result.stdout)
    assert np.all(np.less_equal(Bundle.open_directory(bundle).manifest.thresholds, original_thresholds))


@pytest.mark.parametrize(("removed_category", "key"), [("good", "overkill_rate"), ("defective", "escape_rate")])
def test_report_marks_unknown_rate(cli, bundle, dataset_path, tmp_path, removed_category, key):
    for path in list(dataset_path.glob("*/part-*")):
        if ("defective" if int(path.stem[-2:]) % 3 else "good") == removed_category:
            path.unlink()
    report_path = tmp_path / "page.html"
    assert cli.get_json("eval", bundle, dataset_path, "--side", "all", "--report", report_path)[key] is None
    assert f"The data has no {removed_category} parts." in report_path.read_text("utf-8")


def test_escape_bound_uses_requested_confidence_and_tuned_count(cli, bundle, dataset_path, monkeypatch):
    choose_thresholds = calibration.choose_thresholds
    monkeypatch.setattr(
        calibration, "choose_thresholds", lambda *args: replace(choose_thresholds(*args), tuned_count=3)
    )
    report = cli.get_json("calibrate", bundle, dataset_path, "--side", "all", "--confidence", 0.99, "--unproven")
    escapes = report["escapes"]
    assert escapes["bound"] == pytest.approx(compute_upper_bound(escapes["failed"], 20, tuned_count=3, confidence=0.99))
