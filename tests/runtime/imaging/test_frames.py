"""Arrays and camera buffers, through the detector."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flawline import RawFrame
from flawline.errors import FrameError
from flawline.imaging.frames import check_frame, convert_to_model_pixels
from flawline.imaging.pixel_formats import PIXEL_FORMATS
from flawline.manifest import FrameProfile, Manifest
from support.stub_model import get_box_centres, make_plate_frame

SPECK_POSITION = (12, 44)


def make_manifest(channels=1, bits=8):
    return Manifest(
        architecture="stub", classes=["a"], thresholds=[0.5], input_size=(64, 64), channels=channels, bit_depth=bits
    )


def pack_12_bit_pixels(pixels, name):
    """Pack `pixels` bit by bit, following the GenICam definition of the format `name`."""
    bits = np.unpackbits(pixels.astype("<u2").reshape(-1, 2, 1).view(np.uint8), axis=-1, bitorder="little")
    first, second = bits[:, 0, :12], bits[:, 1, :12]
    bit_fields = [first, second] if name == "Mono12p" else [first[:, 4:], first[:, :4], second]
    return np.packbits(np.hstack(bit_fields), axis=-1, bitorder="little").reshape(len(pixels), -1)


@pytest.mark.parametrize("channels", [1, 3])
def test_every_layout_and_view_returns_the_same_result(detector_factory, channels):
    detector, grey = detector_factory(channels=channels), make_plate_frame(SPECK_POSITION)
    colour = np.dstack([grey] * 3)
    read_only = grey.copy()
    read_only.flags.writeable = False
    frames = {
        "HxWx1": grey[..., None],
        "HxWx3": colour,
        "HxWx4": np.dstack([colour, np.zeros_like(grey)]),
        "crop": np.pad(colour, ((3, 5), (7, 2), (0, 0)))[3:-5, 7:-2],
        "reversed channels": colour[..., ::-1],
        "one channel": colour[..., 1],
        "transposed": grey.T.copy().T,
        "planes": np.stack([grey] * 3).transpose(1, 2, 0),
        "flipped": grey[::-1, ::-1].copy()[::-1, ::-1],
        "broadcast": np.broadcast_to(grey[..., None], (64, 64, 3)),
        "read-only": read_only,
        "float32": grey.astype(np.float32) / 255,
        "float64": colour / 255,
    }
    expected = detector(grey)
    assert get_box_centres(expected) == [SPECK_POSITION]
    for name, frame in frames.items():
        result = detector(frame)
        actual = get_box_centres(result), result.scores.tolist(), result.stats
        assert actual == ([SPECK_POSITION], expected.scores, expected.stats), name


def test_colour_model_receives_the_red_channel_in_every_layout(detector_factory):
    detector = detector_factory(channels=3)
    bgr = np.dstack([make_plate_frame((52, 52)), make_plate_frame(), make_plate_frame(SPECK_POSITION)])
    assert (
        get_box_centres(detector(bgr))
        == get_box_centres(detector(bgr[..., ::-1].copy()[..., ::-1]))
        == [SPECK_POSITION]
    )
    for name, code in [("BGR8", None), ("RGB8", cv2.COLOR_BGR2RGB), ("RGBa8", cv2.COLOR_BGR2RGBA)]:
        buffer = bgr if code is None else cv2.cvtColor(bgr, code)
        assert get_box_centres(detector(RawFrame(buffer.tobytes(), 64, 64, name))) == [SPECK_POSITION]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (None, "must be an array or a RawFrame, got NoneType"),
        ("part.png", "read_image"),
        (np.zeros((3, 64, 64), np.uint8), r"shape must be .*got \(3, 64, 64\)"),
        (np.zeros((1, 64, 64, 3), np.uint8), "shape"),
        (np.zeros((0, 64), np.uint8), "64x0"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000)), "megapixels"),
        (make_plate_frame().astype(np.float32), "floats from 0 to 1"),
        (make_plate_frame().astype(np.uint16), "8-bit model, got uint16"),
        (make_plate_frame().astype(np.int64), "int64"),
        (make_plate_frame() > 50, "bool"),
        (RawFrame(bytes(4096), 64, 64, "YUV422"), "Mono12Packed"),
        (RawFrame(bytes(4096), 64, 64, "Mono8", pitch=32), "pitch"),
        (RawFrame(bytes(8192), 64, 64, "Mono8"), "8192 bytes"),
        (RawFrame(bytes(6272), 65, 64, "Mono12p"), "odd width"),
        (RawFrame(make_plate_frame()[:, ::2], 32, 64, "Mono8"), "contiguous"),
        (RawFrame(None, 64, 64, "Mono8"), "buffer"),
        (RawFrame(bytes(4096), 64.0, 64, "Mono8"), "must be integers"),
    ],
)
def test_unsupported_frame_raises_a_specific_error(frame, message):
    with pytest.raises(FrameError, match=message):
        check_frame(frame, make_manifest())


def test_corrupt_frame_is_a_fault_and_the_next_frame_is_inspected(detector):
    float_frame = make_plate_frame() / 255
    float_frame[3, 3] = np.inf
    truncated_frame = RawFrame(
        pack_12_bit_pixels(make_plate_frame(bits=12), "Mono12p").tobytes()[:-1], 64, 64, "Mono12p"
    )
    out_of_range_frame = RawFrame(make_plate_frame(bits=16), 64, 64, "Mono12")
    for frame, expected_reason in [
        (float_frame, "infinite"),
        (truncated_frame, "truncated"),
        (out_of_range_frame, "out of range for 12 bits"),
    ]:
        result = detector(frame)
        assert result.verdict == "fault"
        assert expected_reason in result.reason
    assert detector(make_plate_frame()).verdict == "pass"


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    name=st.sampled_from([name for name in PIXEL_FORMATS if name.startswith("Mono")]),
    width=st.integers(12, 30).map(lambda pairs: 2 * pairs),
    padding=st.integers(0, 9),
    offset=st.integers(0, 3),
)
def test_mono_formats_decode_exactly(name, width, padding, offset):
    format = PIXEL_FORMATS[name]
    pixels = np.random.default_rng(width).integers(0, 2**format.bits, (25, width), format.dtype)
    rows = pack_12_bit_pixels(pixels, name) if format.packing else pixels.view(np.uint8)
    rows = np.pad(rows, ((0, 0), (0, padding)), constant_values=255)
    raw = RawFrame(memoryview(bytes(offset) + rows.tobytes())[offset:], width, 25, name, rows.shape[1])
    np.testing.assert_array_equal(convert_to_model_pixels(raw, make_manifest(bits=format.bits)), pixels)
    assert np.abs(convert_to_model_pixels(raw, make_manifest()) - pixels * (255 / format.full_scale)).max() <= 0.51


@pytest.mark.parametrize("bits", [8, 12])
@pytest.mark.parametrize("phase", ["RGGB", "GRBG", "GBRG", "BGGR"])
def test_red_bayer_mosaic_decodes_to_red(phase, bits):
    cell = np.array([200 << (bits - 8) if colour == "R" else 0 for colour in phase]).reshape(2, 2)
    mosaic = np.tile(cell, (16, 16)).astype(np.uint8 if bits == 8 else np.uint16)
    pixels = convert_to_model_pixels(RawFrame(mosaic, 32, 32, f"Bayer{phase[:2]}{bits}"), make_manifest(3, bits))
    assert (pixels == (0, 0, cell.max())).all()


@pytest.mark.parametrize("model_bits", [8, 12])
def test_defect_is_detected_in_every_mono_and_bayer_format(detector_factory, model_bits):
    detector = detector_factory(bit_depth=model_bits)
    for name, format in PIXEL_FORMATS.items():
        if format.samples_per_pixel == 1:
            pixels = make_plate_frame(SPECK_POSITION, bits=format.bits)
            rows = np.pad(
                pack_12_bit_pixels(pixels, name) if format.packing else pixels.view(np.uint8), ((0, 0), (0, 3))
            )
            assert get_box_centres(detector(RawFrame(rows, 64, 64, name, rows.shape[1]))) == [SPECK_POSITION], name


def test_12_bit_model_detects_a_defect_of_40_grey_levels(detector_factory):
    detector, frame = detector_factory(bit_depth=12), np.full((64, 64), 3051, np.uint16)
    frame[40:48, 8:16] += 40
    assert get_box_centres(detector(frame)) == [SPECK_POSITION]


PROFILE = FrameProfile(width=(64, 64), height=(64, 64), brightness=(0.3, 0.5), contrast=(0.05, 0.1), scale=1)


def test_underexposed_frame_is_a_fault(detector_factory):
    detector = detector_factory(training_frames=PROFILE)
    result = detector(make_plate_frame(SPECK_POSITION) // 5)
    assert (result.verdict, result.reason[:25]) == ("fault", "the frame is underexposed")
    dark_belt_frame = np.full((64, 64), 20, np.uint8)
    dark_belt_frame[32:48, :16] = make_plate_frame(SPECK_POSITION)[32:48, :16]
    assert detector(dark_belt_frame).verdict == "reject"


def test_overexposed_frame_is_a_fault_even_with_detail(detector_factory):
    detector = detector_factory(training_frames=PROFILE, thresholds=[0.99, 0.5])  # 0.99 excludes saturated cells
    result = detector(cv2.multiply(make_plate_frame(SPECK_POSITION), 3))
    assert (result.verdict, result.reason[:24]) == ("fault", "the frame is overexposed")
    assert detector(cv2.multiply(make_plate_frame(), 1.8)).verdict == "pass"


@pytest.mark.parametrize("profile", [PROFILE, None])
def test_12_bit_frame_for_a_16_bit_model_is_a_fault(detector_factory, profile):
    result = detector_factory(bit_depth=16, training_frames=profile)(make_plate_frame(SPECK_POSITION, bits=12))
    assert result.verdict == "fault"
    assert "bit depth" in result.reason


@pytest.mark.parametrize("channels", [(), (1,), (3,), (4,)])
@pytest.mark.parametrize("transform", [np.rot90, lambda frame: np.rot90(frame, 3), np.asfortranarray])
def test_transposed_view_decodes_like_its_contiguous_copy(bundle, channels, transform):
    view = transform(np.random.default_rng(0).integers(0, 255, (40, 56, *channels), np.uint8))
    actual, expected = (check_frame(frame, bundle.manifest).decode_pixels() for frame in (view, view.copy("C")))
    assert np.array_equal(actual, expected)
