"""A complete line on one machine: a simulated PLC and camera, and `flawline line` between them.

Run: python examples/simulated_line.py [BUNDLE]
The bundle's golden frames are used as the parts' images.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from simulated_plc import SimulatedPlc

from flawline.images import write_image
from flawline.line import Cause
from flawline.loading import open_model

CAUSES_BY_CODE = {cause.code: cause for cause in Cause}


def add_sensor_noise(frame: np.ndarray) -> np.ndarray:
    """Flip the lowest bit of a few pixels, so that no two frames are identical."""
    return frame ^ (np.random.default_rng().random(frame.shape) < 0.001)


def main() -> None:
    bundle = open_model(sys.argv[1] if sys.argv[1:] else "magnetic-tile")
    frames = bundle.golden().frames
    plc = SimulatedPlc()
    with tempfile.TemporaryDirectory() as directory:
        incoming_directory = Path(directory, "incoming")
        incoming_directory.mkdir()
        config_path = Path(shutil.copy(Path(__file__).with_name("line.toml"), directory))
        config_text = (
            config_path.read_text().replace("port = 502", f"port = {plc.port}").replace("port = 9464", "port = 0")
        )
        model_literal = json.dumps(str(bundle.path.resolve()), ensure_ascii=False)
        fit_setting = "" if bundle.manifest.training_frames else 'fit = "resize"\n'  # Ultralytics resizes every frame
        config_path.write_text(fit_setting + config_text.replace('"magnetic-tile"', model_literal), "utf-8")
        line_process = subprocess.Popen(
            [sys.executable, "-m", "flawline", "line", config_path], stdout=subprocess.DEVNULL
        )

        def send_part(label: str, frame: np.ndarray | None, step: int = 1) -> None:
            while not plc.ready:
                if line_process.poll() is not None:
                    sys.exit("the station has stopped")
                time.sleep(0.05)
            start_time, part_id = time.monotonic(), plc.trigger(step)
            if frame is not None:
                write_image(incoming_directory / f"part-{part_id}.png", frame)
            for _ in range(step):
                result_id, verdict, cause_code = plc.results.get(timeout=30)
                elapsed_ms, cause_name = (time.monotonic() - start_time) * 1000, CAUSES_BY_CODE.get(cause_code, "")
                print(
                    f"{label:<20} {elapsed_ms:5.0f} ms  part {result_id:<3} {verdict} {cause_name}".rstrip(), flush=True
                )

        try:
            for frame in frames:
                send_part("normal part", frame)
            send_part("duplicate frame", frames[0])
            send_part("lighting failure", np.zeros_like(frames[0]))
            send_part("missing frame", None)
            send_part("missed trigger", add_sensor_noise(frames[0]), step=2)
            plc.power_off()
            plc.power_on()
            send_part("after PLC restart", add_sensor_noise(frames[1]))
        finally:
            line_process.terminate()
            line_process.wait()
            plc.close()
    sys.exit(line_process.returncode)


if __name__ == "__main__":
    main()
