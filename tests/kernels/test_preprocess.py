"""Compares the preprocess kernel with the host's pixel formats, letterboxing and frame statistics."""

from dataclasses import astuple

import numpy as np
import pytest

from flawline.backends.cuda.preprocessing import build_window_layout, compute_frame_stats
from flawline.imaging.frame_stats import compute_max_cell_curvature, measure_frame
from flawline.imaging.frames import check_frame, convert_channels, convert_to_model_pixels, convert_to_network_input
from flawline.imaging.pixel_formats import PIXEL_FORMATS, RawFrame
from flawline.imaging.windows import Window, build_tile_grid
from flawline.manifest import Manifest
from flawline_kernels.ops.preprocess import PreprocessKernel
from flawline_kernels.ops.result_buffer import IMAGE_STATE_BYTES, ResultHeader

IMAGE_STATE_DTYPE = np.dtype("3u8, 2u4, u8, i4, 3u4")


def make_manifest(channels=1, bit_depth=8, size=(64, 32)):
    return Manifest(
        architecture="any", classes=["a"], thresholds=[0.5], input_size=size, channels=channels, bit_depth=bit_depth
    )


def make_noise(shape, dtype=np.uint8, max_value=255):
    return np.random.default_rng(sum(shape)).integers(0, max_value, shape, dtype, endpoint=True)


def make_raw_noise_frame(format_name, width, height, padding):
    pixel_format = PIXEL_FORMATS[format_name]
    row_bytes = pixel_format.compute_row_bytes(width)
    if pixel_format.packing:
        rows = make_noise((height, row_bytes))
    else:
        samples = make_noise(
            (height, width * pixel_format.samples_per_pixel), pixel_format.dtype, pixel_format.full_scale
        )
        rows = samples.view(np.uint8)
    padded = np.pad(rows, ((0, 0), (0, padding)), constant_values=255).ravel()
    return RawFrame(padded[: len(padded) - padding].copy(), width, height, format_name, row_bytes + padding)


def run_preprocess(device, source, manifest, window=None):
    """Return the kernel's input tensor, its frame sums, and the host's reference tensor."""
    frame = check_frame(source, manifest)
    window = window or Window.from_full_frame(frame.size, manifest.input_size)
    base_array = frame.data
    while isinstance(base_array.base, np.ndarray):
        base_array = base_array.base
    pointer = device.copy_to_device(base_array) + frame.data.ctypes.data - base_array.ctypes.data
    full_scale = manifest.full_scale
    cropped = window.crop_pixels(convert_to_model_pixels(source, manifest))
    expected = convert_to_network_input(window.letterbox.resize_and_pad(cropped, full_scale), full_scale)
    dtype = np.dtype(np.float16 if manifest.channels == 1 else np.float32)
    image = device.copy_to_device(np.full(expected.shape, np.nan, dtype))
    state = device.copy_to_device(np.zeros(IMAGE_STATE_BYTES, "u1"))
    layout = build_window_layout(full_scale, frame.format, frame.size, frame.data.strides, frame.pitch, window, True)
    PreprocessKernel(dtype, manifest.channels)(pointer, layout, image, state, result=0xABC0, sequence=77, stream=0)
    sums, maxima, result, sequence, _ = device.copy_to_host(state, (1,), IMAGE_STATE_DTYPE)[0]
    assert (result, sequence) == (0xABC0, 77)
    header = ResultHeader(*sums.tolist(), *maxima.tolist(), 0, 0, 0, 0)
    return device.copy_to_host(image, expected.shape, dtype), header, expected


def assert_matches_reference(device, source, manifest, window=None, tolerance_levels=1):
    """OpenCV's fixed-point resize may differ by one level. If nothing is resized, pass `tolerance_levels=0`."""
    actual, sums, expected = run_preprocess(device, source, manifest, window)
    epsilon = np.finfo(actual.dtype).eps
    np.testing.assert_allclose(actual, expected, rtol=epsilon, atol=1.001 * tolerance_levels / manifest.full_scale)
    frame = check_frame(source, manifest)
    assert sums.max_second_difference / 2 == compute_max_cell_curvature(convert_channels(frame.decode_pixels(), 1))
    stats = measure_frame(frame.decode_pixels(), frame.format.full_scale)
    assert astuple(compute_frame_stats(sums, frame)) == pytest.approx(astuple(stats), abs=1e-6)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("format_name", PIXEL_FORMATS)
def test_pixel_format_is_decoded_exactly(device, format_name, channels):
    bit_depth = PIXEL_FORMATS[format_name].bits
    frame = make_raw_noise_frame(format_name, 64, 31, padding=4)
    assert_matches_reference(device, frame, make_manifest(channels, bit_depth), tolerance_levels=0)


@pytest.mark.parametrize("format_name", ["Mono16", "Mono12p", "Mono12Packed", "BayerGR12", "RGBa8"])
@pytest.mark.parametrize("bit_depth", [8, 12])
def test_odd_width_odd_pitch_and_bit_depth_conversion_match_the_reference(device, format_name, bit_depth):
    assert_matches_reference(device, make_raw_noise_frame(format_name, 45, 37, padding=3), make_manifest(3, bit_depth))


@pytest.mark.parametrize("size", [(24, 24), (128, 64), (641, 479), (4096, 25), (27, 700), (131, 71)])
@pytest.mark.parametrize("channel_shape", [(), (3,)])
def test_letterbox_matches_the_reference(device, size, channel_shape):
    assert_matches_reference(device, make_noise((size[1], size[0], *channel_shape)), make_manifest(*channel_shape))


VIEWS = {
    "crop": lambda array: array[3:40, 5:50, :3],
    "reversed channels": lambda array: array[..., 2::-1],
    "flipped": lambda array: array[::-1, ::-2],
    "transposed": lambda array: array.transpose(1, 0, 2),
    "one channel": lambda array: array[..., 1:2],
    "planar": lambda array: array.reshape(4, 50, 60)[:3].transpose(1, 2, 0),
    "broadcast": lambda array: np.broadcast_to(array[..., :1], (50, 60, 3)),
}


@pytest.mark.parametrize("view_name", VIEWS)
@pytest.mark.parametrize(("dtype", "bit_depth"), [(np.uint8, 8), (np.uint16, 12)])
def test_strided_view_matches_the_reference(device, view_name, dtype, bit_depth):
    frame = VIEWS[view_name](make_noise((50, 60, 4), dtype, 2**bit_depth - 1))
    assert_matches_reference(device, frame, make_manifest(3, bit_depth))


@pytest.mark.parametrize("format_name", ["Mono12p", "BayerGB8"])
@pytest.mark.parametrize("scale", [1, 0.7, 1.6])
def test_tile_equals_a_crop_of_the_decoded_frame(device, format_name, scale):
    for window in build_tile_grid((99, 53), (64, 32), scale):
        assert_matches_reference(device, make_raw_noise_frame(format_name, 99, 53, padding=0), make_manifest(3), window)


@pytest.mark.parametrize("position", [(0, 0), (239, 111), (247, 119), (255, 127), (495, 263), (2, 256)])
def test_one_bright_pixel_sets_has_detail_at_any_position(device, position):
    frame = np.full((264, 500), 90, np.uint8)
    _, sums, _ = run_preprocess(device, frame, make_manifest())
    assert not compute_frame_stats(sums, check_frame(frame, make_manifest())).has_detail
    frame[position[::-1]] = 255
    assert_matches_reference(device, frame, make_manifest())


def test_sums_do_not_overflow_on_a_bright_16_bit_frame(device):
    assert_matches_reference(device, 65535 - make_noise((127, 700, 3), np.uint16, 300), make_manifest(1, 16))


@pytest.mark.parametrize("phase", ["RG", "GR", "GB", "BG"])
def test_red_only_bayer_mosaic_decodes_to_red(device, phase):
    mosaic = np.zeros((32, 64), np.uint8)
    index = {"RG": 0, "GR": 1, "GB": 2, "BG": 3}[phase]
    mosaic[index // 2 :: 2, index % 2 :: 2] = 255
    actual, _, _ = run_preprocess(device, RawFrame(mosaic, 64, 32, f"Bayer{phase}8"), make_manifest(3))
    assert actual.mean((1, 2)) == pytest.approx([1, 0, 0])


@pytest.mark.parametrize("position", [(260, 60), (100, 132)])
def test_bright_pixel_in_the_last_cell_after_a_full_tile_matches_the_reference(device, position):
    frame = np.full((17 * 8, 33 * 8), 90, np.uint8)
    frame[position[::-1]] = 255
    assert_matches_reference(device, frame, make_manifest())
