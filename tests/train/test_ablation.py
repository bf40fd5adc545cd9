import pytest

from flawline.errors import ConfigError
from flawline_train.commands.ablate import run_ablation
from flawline_train.commands.synth import simulate_dataset
from flawline_train.models import get_network_config
from flawline_train.training import ablation
from flawline_train.training.trainer import Trainer

METRIC_NAMES = ("map50", "map50_95", "f1", "precision", "recall")


@pytest.mark.parametrize("table", ablation.ABLATION_TABLES)
def test_table_rows_are_distinct_networks(table):
    model_names = ablation.ABLATION_TABLES[table]
    assert len({get_network_config(name).model_dump_json() for name in model_names}) == len(model_names) >= 5


def test_ablate_writes_table_and_resumes_without_training(tmp_path, monkeypatch):
    simulate_dataset(tmp_path / "data", count=15)
    monkeypatch.setitem(ablation.ABLATION_TABLES, "pair", ["swift", "yolov8n+ham"])
    run_ablation("pair", tmp_path / "data", tmp_path / "out", size="64", epochs=1)
    table_path = tmp_path / "out" / "pair.md"
    original_text = table_path.read_text()
    assert [line.split("`")[1] for line in original_text.splitlines()[2:4]] == ["swift", "yolov8n+ham"]
    table_path.unlink()
    monkeypatch.setattr(Trainer, "_train_step", lambda *_: pytest.fail("a finished row was trained again"))
    run_ablation("pair", tmp_path / "data", tmp_path / "out", size="64", epochs=1)
    assert table_path.read_text() == original_text
    with pytest.raises(ConfigError, match="the choices are ahf-3"):
        run_ablation("six", tmp_path / "data", tmp_path / "out")


def test_multiple_seeds_use_t_interval():
    text = ablation.format_markdown_table({"ahf": [dict.fromkeys(METRIC_NAMES, value) for value in (0.5, 0.6, 0.7)]})
    assert "0.600 (0.35 to 0.85)" in text  # 4.303 * 0.1 / sqrt(3) = 0.248
