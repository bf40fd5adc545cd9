from pathlib import Path

import pytest

from flawline.errors import ConfigError
from flawline.images import write_image
from flawline.line.config import read_config
from support.line_helpers import make_defective_frame

SOURCE_TABLE = "\n[folder]\npath = 'in'\n"
MODBUS_TABLE = "\n[modbus]\nhost = '127.0.0.1'\n"


@pytest.mark.parametrize(
    ("text", "key", "allowed"),
    [
        ("deadline = 5" + SOURCE_TABLE, "'deadline'", "deadline_ms"),
        ("deadline_ms = 0" + SOURCE_TABLE, "deadline_ms", "greater than 0"),
        ("deadline_ms = '50 ms'" + SOURCE_TABLE, "deadline_ms", "number"),
        ("deadline_ms = nan" + SOURCE_TABLE, "deadline_ms", "finite"),
        ("queue_size = true" + SOURCE_TABLE, "queue_size", "integer"),
        ("fit = 'tiles'" + SOURCE_TABLE, "fit", "'tile' or 'resize'"),
        ("", "source", "[basler], [folder], [video]"),
        (SOURCE_TABLE + "[video]\ndevice = 0", "source", "exactly one"),
        (SOURCE_TABLE + "deadline_ms = 5", "folder: unknown key 'deadline_ms'", "path, settle_ms"),
        (SOURCE_TABLE + "delete = true\nquota_mb = 5", "quota_mb", "remove one"),
        ("[folder]", "folder.path", "required"),
        ("[video]", "video", "one of path, url and device"),
        ("[basler]\ntransport = 'GigE'", "basler.transport", "'gige', 'usb' or 'emulator'"),
        ("[basler]\ntransport = 'emulator'\ntrigger = 'Line1'" + MODBUS_TABLE, "basler.trigger", "remove one"),
        (SOURCE_TABLE + MODBUS_TABLE + "port = 70000", "modbus.port", "65535"),
        ("last_id = 255" + SOURCE_TABLE + MODBUS_TABLE, "last_id", "1 to 65535"),
        ("deadline_ms = 50" + SOURCE_TABLE + MODBUS_TABLE, "folder.settle_ms", "less than deadline_ms"),
        (SOURCE_TABLE + "[records]\nfolder = 'r'\nimages = ['bad']", "records.images", "'pass', 'reject' or 'fault'"),
        (
            SOURCE_TABLE + "[rules.classes.speck]\nallowed = -1",
            "rules.classes.speck.allowed",
            "greater than or equal to 0",
        ),
        ("rules = 'missing.toml'" + SOURCE_TABLE, "missing.toml", "No such file"),
        ("deadline_ms = 1,5", "line 2", "not valid TOML"),
    ],
)
def test_config_error_names_the_key_and_the_allowed_values(tmp_path, text, key, allowed):
    path = tmp_path / "line.toml"
    path.write_text(f"model = 'bundle'\n{text}")
    with pytest.raises(ConfigError) as error_info:
        read_config(path)
    message = str(error_info.value)
    assert key in message and allowed in message
    assert str(tmp_path) in message and "\n" not in message


def test_paths_are_relative_to_a_config_with_bom_and_crlf(tmp_path):
    (tmp_path / "rules.toml").write_text("classes.speck.allowed = 2")
    text = "model = '缺陷 ø'\nfit = 'tile'\nrules = 'rules.toml'" + SOURCE_TABLE + "[records]\nfolder = '/data'"
    (tmp_path / "line.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    settings = read_config(tmp_path / "line.toml")
    paths = Path(settings.model), settings.folder.path, settings.records.folder
    assert paths == (tmp_path / "缺陷 ø", tmp_path / "in", Path("/data"))
    assert (settings.fit, settings.rules.classes["speck"].allowed) == ("tile", 2)
    assert settings.metrics is settings.modbus is None


def test_station_constructor_validates_settings(station_factory):
    with pytest.raises(ConfigError, match=r"unknown key 'deadline'.*deadline_ms"):
        station_factory(deadline=5)


CAMERA_MODULE_SOURCE = """
from pathlib import Path

from flawline import read_image
from flawline.line.sources.base import FrameSource, SourceSettings

class SETTINGS_CLASS(SourceSettings):
    path: Path

    def create_source(self, station, is_triggered):
        class StillImageSource(FrameSource):
            def open_input(_): ...

            def poll_frames(source):
                station.push(read_image(self.path))
                source.stopping.set()

        return StillImageSource(station, is_triggered)
"""


def test_new_source_needs_only_one_module(tmp_path, config_writer, line_launcher):
    (tmp_path / "still.py").write_text(CAMERA_MODULE_SOURCE)
    write_image(tmp_path / "part.png", make_defective_frame())
    registration_prelude = (
        "import flawline.line.sources as sources\n"
        f"sources.__path__.append({str(tmp_path)!r})\n"
        "exec(open(sources.__file__).read(), vars(sources))"
    )
    exit_code, printed_verdicts = line_launcher(
        config_writer("[still]\npath = 'part.png'"), registration_prelude
    ).wait_for_exit()
    assert (exit_code, [record["verdict"] for record in printed_verdicts]) == (0, ["reject"])
