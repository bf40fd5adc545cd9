import numpy as np
import pytest

from flawline import Rules
from flawline.errors import ConfigError
from flawline.tasks.detection.rules import RuleEvaluator
from support.stub_model import make_plate_frame

CLASSES = ["pit", "hairline crack", "划痕"]
RULES = """
pixels_per_mm = 4
ignore = [[0, 0, 100, 20]]

[classes.pit]
min_size_mm = 2.5
allowed = 1

[classes."hairline crack"]
min_size_px = 30
ignore = [[200, 200, 300, 300]]
"""


@pytest.fixture
def rules_writer(tmp_path):
    def write_rules(text, **options):
        (tmp_path / "rules.toml").write_text(text, **{"encoding": "utf-8"} | options)
        return tmp_path / "rules.toml"

    return write_rules


@pytest.mark.parametrize("file_options", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}], ids=["plain", "notepad"])
@pytest.mark.parametrize(
    ("detections", "reason"),
    [
        ([(0, 50, 50, 60, 52)], None),
        ([(0, 50, 50, 60, 52), (0, 70, 70, 72, 80)], "2 pit (1 allowed)"),
        ([(0, 50, 50, 60, 52), (0, 70, 70, 79.9, 79.9)], None),
        ([(1, 50, 50, 79, 79)], None),
        ([(1, 210, 210, 300, 300)], None),
        ([(1, 210, 210, 301, 300)], "1 hairline crack"),
        ([(2, 210, 210, 211, 211)], "1 划痕"),
        ([(2, 0, 0, 100, 20), (1, 10, 5, 90, 15)], None),
        ([(2, 0, 0, 100, 21), (1, 10, 50, 90, 55)], "1 hairline crack, 1 划痕"),
    ],
)
def test_rules_apply_sizes_counts_and_zones(rules_writer, file_options, detections, reason):
    rows = np.float32(detections)
    assert (
        RuleEvaluator(rules_writer(RULES, **file_options), CLASSES)(rows[:, 1:], rows[:, 0].astype(np.int32)) == reason
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[classes.Pit]", "no class 'Pit'; its classes are pit"),
        ("[pit]\nallowed = 1", "unknown key 'pit'; the keys are pixels_per_mm, ignore, classes"),
        ("[classes.pit]\nmin_size = 3", "classes.pit: unknown key 'min_size'.*min_size_px"),
        ("[classes.pit]\nmin_size_mm = 3", "requires the top-level key pixels_per_mm"),
        ("pixels_per_mm = 2\n[classes.pit]\nmin_size_mm = 3\nmin_size_px = 3", "specify only one"),
        ("[classes.pit]\nallowed = true", "classes.pit.allowed"),
        ("[classes.pit]\nallowed = -1", "classes.pit.allowed"),
        ("[classes.pit]\nmin_size_px = inf", "classes.pit.min_size_px"),
        ("[classes.pit]\nmin_size_px = 2,5", "not valid TOML.*line 2"),
        ("ignore = [[50, 50, 20, 20]]", "left < right"),
        ("ignore = [0, 0, 20, 20]", r"a list of zones.*\[\[left"),
    ],
)
def test_invalid_rules_error_names_the_file_and_the_key(rules_writer, text, message):
    with pytest.raises(ConfigError, match=f"rules.toml: .*{message}"):
        RuleEvaluator(rules_writer(text), CLASSES)


def test_invalid_rules_dict_raises_config_error():
    with pytest.raises(ConfigError, match="requires the top-level key pixels_per_mm"):
        RuleEvaluator({"classes": {"pit": {"min_size_mm": 1}}}, CLASSES)


def test_an_allowed_defect_passes_and_is_still_listed(detector_factory, rules_writer):
    detector = detector_factory(rules=rules_writer("[classes.speck]\nallowed = 1"))
    one_speck_result, two_speck_result = (
        detector(make_plate_frame((4, 4))),
        detector(make_plate_frame((4, 4), (60, 60))),
    )
    assert (one_speck_result.verdict, len(one_speck_result.boxes)) == ("pass", 1)
    assert (two_speck_result.verdict, two_speck_result.reason) == ("reject", "2 speck (1 allowed)")


@pytest.mark.parametrize(("fit", "zone"), [(None, [90, 90, 128, 128]), ("tile", [96, 96, 112, 112])])
def test_zones_are_in_frame_pixels(detector_factory, fit, zone):
    detector = detector_factory(fit, Rules(ignore=[zone]))
    assert [detector(make_plate_frame(position, size=(128, 128))).verdict for position in [(100, 100), (52, 52)]] == [
        "pass",
        "reject",
    ]
