import io
import struct

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from flawline.errors import FrameError
from flawline.images import MAX_FILE_BYTES, decode_image, encode_image, list_images, read_image, read_image_size

SAMPLE_IMAGE = Image.fromarray(cv2.blur(np.random.default_rng(0).integers(0, 256, (72, 96, 3), np.uint8), (3, 3)))


def encode_with_pillow(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.sampled_from([(".png", 8), (".png", 16), (".tif", 8), (".tif", 16), (".bmp", 8)]),
    st.integers(1, 40),
    st.integers(1, 40),
    st.sampled_from([(), (3,)]),
)
def test_lossless_formats_round_trip_exactly(file_format, width, height, channels):
    suffix, bits = file_format
    pixels = np.random.default_rng(width).integers(0, 2**bits, (height, width, *channels), f"uint{bits}")
    actual = decode_image(encode_image(pixels, suffix), "file")
    assert actual.dtype == pixels.dtype
    np.testing.assert_array_equal(actual, pixels)


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *[("PNG", mode) for mode in ("1", "P", "LA", "RGBA")],
        *[("TIFF", mode) for mode in ("1", "P", "LA", "RGBA")],
        *[("BMP", mode) for mode in ("P", "RGBA")],
        *[("JPEG", mode) for mode in ("L", "RGB", "CMYK")],
    ],
)
def test_other_colour_modes_match_pillow(format, mode):
    image = SAMPLE_IMAGE.convert(mode)
    if "A" in mode:
        image.putalpha(100)
    content = encode_with_pillow(image, format)
    actual, expected = np.atleast_3d(decode_image(content, "file")), Image.open(io.BytesIO(content)).convert("RGB")
    assert np.abs(actual[..., ::-1].astype(int) - expected).max() <= 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, format, orientation):
    exif, path = Image.Exif(), tmp_path / "part"
    exif[0x0112] = orientation
    path.write_bytes(encode_with_pillow(SAMPLE_IMAGE, format, exif=exif))
    expected_image = ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes())))
    assert read_image_size(path) == expected_image.size == ((72, 96) if orientation > 4 else (96, 72))
    assert np.abs(read_image(path)[..., ::-1].astype(int) - expected_image).max() <= 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.sampled_from([".jpg", ".png", ".bmp", ".tif"]), st.floats(0, 0.99), st.booleans())
def test_partially_written_file_raises(suffix, written_fraction, preallocated):
    content = encode_image(np.asarray(SAMPLE_IMAGE), suffix)
    truncated = content[: int(len(content) * written_fraction)]
    with pytest.raises(FrameError, match=r"^file: "):
        decode_image(truncated.ljust(len(content), b"\0") if preallocated and suffix != ".bmp" else truncated, "file")


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sampled_from([".jpg", ".png", ".bmp", ".tif"]), st.integers(-200, 200), st.binary(min_size=1, max_size=4))
def test_corrupt_header_raises_only_frame_error(suffix, offset, corrupt_bytes):
    content = bytearray(encode_image(np.asarray(SAMPLE_IMAGE), suffix))
    content[offset : offset + len(corrupt_bytes) or None] = corrupt_bytes
    try:
        assert decode_image(bytes(content), "file").size
    except FrameError as error:
        assert str(error).startswith("file: ")


@pytest.mark.parametrize(
    ("format", "options"),
    [("JPEG", {}), ("PNG", {}), ("TIFF", {"compression": "tiff_lzw"})],
)
def test_zeroed_data_block_raises(format, options):
    content = bytearray(encode_with_pillow(SAMPLE_IMAGE, format, **options))
    content[1000:1512] = bytes(512)
    with pytest.raises(FrameError, match="truncated or corrupt"):
        decode_image(bytes(content), "file")


def test_truncated_jpeg_with_end_marker_raises():
    content = encode_with_pillow(SAMPLE_IMAGE, "JPEG")
    with pytest.raises(FrameError, match="truncated or corrupt"):
        decode_image(content[:-300] + content[-2:], "file")


def test_jpeg_padding_and_trailers_are_ignored():
    content = encode_with_pillow(SAMPLE_IMAGE, "JPEG")
    for padded in (
        content + b"trailer",
        content[:-2] + bytes(700) + content[-2:],
        content[:-2] + b"\1\2\3\4\5\6" + content[-2:],
        content[:20] + bytes(40) + content[20:],
    ):
        np.testing.assert_array_equal(decode_image(padded, "file"), decode_image(content, "file"))


def test_limits_are_checked_before_decoding(tmp_path):
    header = bytearray(encode_with_pillow(SAMPLE_IMAGE, "BMP"))
    header[18:26] = struct.pack("<ii", 30_000, 30_000)
    with pytest.raises(FrameError, match="30000x30000 exceeds the limit"):
        decode_image(bytes(header), "file")
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(FrameError, match="file size exceeds the limit"):
        read_image(tmp_path / "huge.png")


def test_multi_page_tiff_raises():
    with pytest.raises(FrameError, match="multiple pages"):
        decode_image(encode_with_pillow(SAMPLE_IMAGE, "TIFF", save_all=True, append_images=[SAMPLE_IMAGE]), "file")


def test_list_images_ignores_suffix_case_and_skips_hidden_files_and_symlink_loops(tmp_path):
    expected_names = ["a.JPG", "b/c.Tiff", "검사/缺陷 ø 1/d.png"]
    for name in [*expected_names, "._a.JPG", ".trash/e.png", "notes.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(encode_with_pillow(SAMPLE_IMAGE, "PNG"))
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert list_images(tmp_path) == [tmp_path / name for name in expected_names]
    assert {read_image(path).shape for path in list_images(tmp_path)} == {(72, 96, 3)}
