"""Drawing a verdict and detections on a frame."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from flawline.imaging.frames import convert_bit_depth, convert_channels
from flawline.result import Result, Verdict

_VERDICT_COLOURS = {Verdict.PASS: "#1a7f37", Verdict.REJECT: "#cf222e", Verdict.FAULT: "#9a6700"}
_CLASS_COLOURS = ("#ffb000", "#00d5ff", "#ff6ec7", "#7cfc00", "#c9a0ff", "#ff7f50", "#fff44f", "#40e0d0")


def annotate_frame(pixels: np.ndarray, result: Result, classes: Sequence[str], bit_depth: int = 8) -> np.ndarray:
    """Return an annotated 8-bit BGR image. The verdict bar is appended below the frame, so that it hides no defect."""
    height, width = pixels.shape[:2]
    text_size = max(12, min(width, height) // 30)
    line_width, margin = max(2, text_size // 8), text_size // 4
    font = ImageFont.load_default(text_size)
    image = Image.new("RGB", (width, height + 2 * text_size), _VERDICT_COLOURS[result.verdict])
    image.paste(
        Image.fromarray(cv2.cvtColor(convert_channels(convert_bit_depth(pixels, bit_depth, 8), 3), cv2.COLOR_BGR2RGB))
    )
    draw = ImageDraw.Draw(image)
    for box, score, class_id in list(zip(result.boxes, result.scores, result.class_ids, strict=True))[::-1]:
        colour = _CLASS_COLOURS[class_id % len(_CLASS_COLOURS)]
        left, top = np.maximum(box[:2] - line_width - 1, 0).tolist()
        right, bottom = np.minimum(np.maximum(box[2:], box[:2]) + line_width, (width - 1, height - 1)).tolist()
        draw.rectangle((left, top, right, bottom), outline=colour, width=line_width)
        label = f"{' '.join(classes[class_id].split())} {score:.2f}"
        label_width, label_height = font.getlength(label) + 2 * margin, text_size + margin
        x = max(0, min(left, width - label_width))
        y = top - label_height if top >= label_height else min(bottom, height - label_height)
        draw.rectangle((x, y, x + label_width, y + label_height), fill=colour)
        draw.text((x + margin, y + label_height / 2), label, "black", font, anchor="lm")
    caption = " ".join(f"{result.verdict.upper()} {result.reason}".split())
    draw.text((2 * margin, height + text_size), caption, "white", font, anchor="lm")
    return cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR)


def concatenate_images(images: Sequence[np.ndarray], height: int = 320, gap: int = 6) -> np.ndarray:
    """Resize BGR `images` to `height` pixels, and concatenate them horizontally, `gap` pixels apart."""
    row = []
    for image in images:
        size = max(1, round(image.shape[1] * height / len(image))), height
        row += [cv2.resize(image, size, interpolation=cv2.INTER_AREA), np.full((height, gap, 3), 255, np.uint8)]
    return np.hstack(row[:-1])
