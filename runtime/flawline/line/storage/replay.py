"""Runs stored images through another model, to see which verdicts it would change."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from flawline.detector import Detector
from flawline.errors import FrameError
from flawline.images import read_image
from flawline.imaging.frames import convert_bit_depth
from flawline.line.storage.database import open_records
from flawline.line.storage.image_store import IMAGE_DIRECTORY_NAME, list_stored_images
from flawline.result import Result


@dataclass(frozen=True)
class ReplayedPart:
    part: int
    time: str
    image: str
    before: str
    after: str
    reason: str  # for the new verdict

    @property
    def changed(self) -> bool:
        return self.before != self.after


def replay_stored_images(directory: Path, detector: Detector) -> Iterator[ReplayedPart]:
    """Yield the result for each image in a records directory, oldest first. The station may be running."""
    with closing(open_records(directory, write=False)) as connection:
        for path in list_stored_images(directory / IMAGE_DIRECTORY_NAME):
            for row in connection.execute("SELECT * FROM parts WHERE image = ?", [path.name]).fetchall():
                try:
                    result = detector(
                        convert_bit_depth(read_image(path), row["image_bits"], detector.manifest.bit_depth)
                    )
                except FrameError as error:
                    if not path.exists():  # the quota has just evicted the image
                        continue
                    result = Result.create_fault(str(error))
                yield ReplayedPart(
                    row["part"], row["time"], str(path), row["verdict"], result.verdict.value, result.reason
                )
