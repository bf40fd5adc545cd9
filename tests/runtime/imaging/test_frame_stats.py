import cv2
import numpy as np
import pytest

from flawline.images import read_image
from flawline.imaging.frame_stats import measure_frame


def simulate_frame(level, noise, bits=8, size=(400, 300), shading=0.0):
    """`level` and `noise` are on the 8-bit scale."""
    rows, columns = np.mgrid[-1 : 1 : size[1] * 1j, -1 : 1 : size[0] * 1j]
    intensity = level * (1 - shading * (rows**2 + columns**2)) + np.random.default_rng(0).normal(0, noise, size[::-1])
    return (intensity.clip(0, 255) * ((2**bits - 1) / 255)).astype(np.uint8 if bits == 8 else np.uint16)


@pytest.mark.parametrize(("level", "noise"), [(0, 0), (3, 2), (8, 8), (128, 0), (128, 20), (252, 3), (300, 0)])
def test_noise_and_shading_are_not_detail(level, noise):
    frame = simulate_frame(level, noise)
    assert not measure_frame(frame, 255).has_detail
    assert not measure_frame(simulate_frame(level, noise, shading=0.25), 255).has_detail
    assert not measure_frame(simulate_frame(level, noise, bits=12), 4095).has_detail
    assert not measure_frame(cv2.cvtColor(frame, cv2.COLOR_BayerBG2BGR), 255).has_detail
    assert not measure_frame(
        cv2.imdecode(cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 75])[1], 0), 255
    ).has_detail


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize("level", [2, 254])
def test_stuck_pixels_in_dark_or_saturated_frames_are_not_detail(level, bits):
    frame = simulate_frame(level, 0.3, bits)
    frame[[21, 150, 277], [33, 200, 390]] = 0 if level > 128 else 2**bits - 1
    assert not measure_frame(frame, 2**bits - 1).has_detail


@pytest.mark.parametrize(("level", "level_offset"), [(10, 30), (128, -30), (245, -30)])
def test_one_small_mark_in_a_large_plain_frame_is_detail(level, level_offset):
    frame = simulate_frame(level, 2, size=(1000, 800))
    frame[403:411, 77:85] = level + level_offset
    assert measure_frame(frame, 255).has_detail


@pytest.mark.parametrize("level", [0, 100, 255])
def test_a_blank_frame_is_a_fault(detector, level):
    result = detector(simulate_frame(level, 3, size=(128, 96)))
    assert result.verdict == "fault"
    assert "blank" in result.reason
    assert result.stats.brightness == pytest.approx(level / 255, abs=0.01)


def test_all_magnetic_tile_images_have_detail(real_data):
    paths = sorted(real_data.glob("magnetic-tile/MT_*/Imgs/*.jpg"))
    assert len(paths) == 1344
    assert [path.name for path in paths if not measure_frame(read_image(path), 255).has_detail] == []
