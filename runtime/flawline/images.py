"""Image files: finding, reading and writing them."""

import io
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import BmpImagePlugin, Image, ImageFile, JpegImagePlugin, PngImagePlugin, TiffImagePlugin

from flawline.errors import FlawlineError, FrameError
from flawline.imaging.geometry import Size

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff"})
MAX_PIXELS = 256_000_000
MAX_FILE_BYTES = 1 << 30

_JPEG_END_MARKER = b"\xff\xd9"
_MAX_JPEG_PADDING_BYTES = 16
_SPLIT_HINT = "split it into smaller images"
_CORRUPT_HINT = "copy or save it again"
_ORIENTATION_TAG = 0x0112
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_HEADER_READERS: dict[bytes, type[ImageFile.ImageFile]] = {
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
    b"\x89P": PngImagePlugin.PngImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"II": TiffImagePlugin.TiffImageFile,
    b"MM": TiffImagePlugin.TiffImageFile,
}


def is_image_name(path: Path) -> bool:
    """Return True for an image suffix, unless the file is hidden, like macOS's `._name.jpg` on shared drives."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


def walk_directories(
    roots: Iterable[Path], error_type: type[FlawlineError], skip_prefixes: tuple[str, ...] = (".",)
) -> Iterator[tuple[Path, Path, list[str]]]:
    """Yield (root, directory, file names) once for each directory under `roots`, following symbolic links.

    Subdirectories whose names start with one of `skip_prefixes` are skipped. An `OSError` is raised as `error_type`.
    """

    def raise_error(error: OSError) -> None:
        raise error_type(f"{error.strerror}", path=error.filename) from error

    visited_paths = set()
    for root in roots:
        for directory, subdirectories, file_names in os.walk(root, onerror=raise_error, followlinks=True):
            if (real_path := os.path.realpath(directory)) in visited_paths:
                subdirectories.clear()
                continue
            visited_paths.add(real_path)
            subdirectories[:] = sorted(name for name in subdirectories if not name.startswith(skip_prefixes))
            yield root, Path(directory), file_names


def list_images(directory: Path) -> list[Path]:
    """Return the sorted image paths under `directory`, following symbolic links and skipping hidden directories."""
    paths = (
        parent / name for _, parent, file_names in walk_directories([directory], FrameError) for name in file_names
    )
    return sorted(filter(is_image_name, paths))


def read_image(path: Path | str) -> np.ndarray:
    """Read an image file at its stored bit depth, and apply its EXIF orientation.

    Args:
        path: A single-page JPEG, PNG, BMP or TIFF file of at most 1 GiB and 256 megapixels.

    Returns:
        An array of shape (H, W) for a grey image, and otherwise (H, W, 3) in BGR order. Alpha is dropped.

    Raises:
        FrameError: The file is unreadable, truncated, corrupt, too large, or in an unsupported format.
    """
    try:
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise FrameError(f"file size exceeds the limit of {MAX_FILE_BYTES >> 20} MiB", path=path, hint=_SPLIT_HINT)
        return decode_image(Path(path).read_bytes(), path)
    except OSError as error:
        raise FrameError(f"{error.strerror}", path=path) from error


def decode_image(content: bytes, source: Path | str) -> np.ndarray:
    """Decode `content` as `read_image` does. `source` is the path that errors report."""
    header = read_header(io.BytesIO(content), source)
    if getattr(header, "is_animated", False):
        raise FrameError("contains multiple pages", path=source, hint="save each page as a separate image")
    try:
        pixels = _decode_pixels(header, content)
    except (OSError, SyntaxError, ValueError, cv2.error):
        pixels = None
    if pixels is None:
        raise FrameError("the image is truncated or corrupt", path=source, hint=_CORRUPT_HINT)
    return pixels


def read_image_size(path: Path) -> Size:
    """Return the (width, height) of the image that `read_image` would return, reading only the header."""
    try:
        with path.open("rb") as file:
            header = read_header(file, path)
            # Pillow reports a TIFF's size with the orientation already applied.
            is_transposed = (
                header.format != "TIFF" and header.getexif().get(_ORIENTATION_TAG) in _TRANSPOSED_ORIENTATIONS
            )
    except OSError as error:
        raise FrameError(error.strerror or str(error), path=path) from error
    return (header.height, header.width) if is_transposed else header.size


def encode_image(pixels: np.ndarray, suffix: str = ".png") -> bytes:
    return cv2.imencode(suffix, pixels)[1].tobytes()


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Write an image file, replacing any existing one.

    Args:
        path: The output file. Its suffix selects the format.
        pixels: A grey (H, W) or BGR (H, W, 3) array of uint8, or of uint16 for PNG and TIFF.

    Raises:
        OSError: The file can't be written.
    """
    path.write_bytes(encode_image(pixels, path.suffix))


def read_header(file: io.BufferedIOBase, source: Path | str) -> ImageFile.ImageFile:
    """Parse the header of `file` and check its pixel count. `source` is the path that errors report."""
    reader = _HEADER_READERS.get(file.read(2))
    if reader is None:
        raise FrameError("empty, or not a JPEG, PNG, BMP or TIFF image", path=source, hint="convert it to one of these")
    file.seek(0)
    try:
        header = reader(file)  # type: ignore[arg-type]
    except (OSError, SyntaxError, ValueError) as error:
        raise FrameError(f"the image is truncated or corrupt ({error})", path=source, hint=_CORRUPT_HINT) from error
    if header.width * header.height > MAX_PIXELS:
        raise FrameError(
            f"image size {header.width}x{header.height} exceeds the limit of {MAX_PIXELS // 10**6} megapixels",
            path=source,
            hint=_SPLIT_HINT,
        )
    return header


def _decode_pixels(header: ImageFile.ImageFile, content: bytes) -> np.ndarray | None:
    """Return None or raise on corrupt data, which OpenCV silently fills in a JPEG or 8-bit TIFF, hiding defects."""
    is_grey = header.mode in ("1", "L", "LA")
    if _is_pillow_tiff(header):
        return np.array(header.convert("L")) if is_grey else np.asarray(header.convert("RGB"))[..., ::-1].copy()
    if header.format != "JPEG":
        header.verify()
    elif content.find(_JPEG_END_MARKER, header.fp.tell()) < 0 or not _is_valid_jpeg(content):  # type: ignore[union-attr]
        return None
    colour_flag = cv2.IMREAD_GRAYSCALE if is_grey else cv2.IMREAD_ANYCOLOR
    return cv2.imdecode(np.frombuffer(content, np.uint8), colour_flag | cv2.IMREAD_ANYDEPTH)


def _is_pillow_tiff(header: ImageFile.ImageFile) -> bool:
    """Return True for a TIFF within Pillow's size limit and of at most 8 bits, as Pillow truncates deeper colour."""
    return (
        isinstance(header, TiffImagePlugin.TiffImageFile)
        and max(header.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, [1])) <= 8
        and header.width * header.height <= (Image.MAX_IMAGE_PIXELS or MAX_PIXELS)
    )


def _is_valid_jpeg(content: bytes) -> bool:
    """Return False if the entropy-coded data ends early or late, except for the padding that some cameras add."""
    import simplejpeg

    try:
        simplejpeg.decode_jpeg(content, "GRAY", min_height=1, min_width=1)
    except ValueError as error:
        # simplejpeg reports libjpeg's warnings only as text.
        if match := re.search(r"(\d+) extraneous bytes before marker 0x(\w\w)", str(error)):
            byte_count, is_in_header = int(match[1]), not 0xD0 <= int(match[2], 16) <= 0xD9
            return (
                is_in_header or byte_count <= _MAX_JPEG_PADDING_BYTES or bytes(byte_count) + _JPEG_END_MARKER in content
            )
        return not str(error).startswith(("Corrupt", "Premature", "Unsupported marker"))
    return True
