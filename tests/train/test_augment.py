import itertools

import cv2
import numpy as np
import pytest

from flawline.imaging.geometry import compute_box_intersections
from flawline_train.data.augmentation.copy_paste import cut_defect, find_box_at_point, paste_defect
from flawline_train.data.augmentation.transforms import (
    AugmentationConfig,
    apply_mixup,
    build_mosaic,
    sample_random_crop,
)
from flawline_train.data.labeled_image import LabeledImage

NO_BOXES = np.empty((0, 4), np.float32), np.empty(0, np.int32)


def create_white_box_image(rng, channels=()):
    """Return a black image of random size with one labeled white box."""
    width, height = rng.integers(60, 300, 2)
    (x, y), (box_width, box_height) = rng.integers(0, (width - 30, height - 30)), rng.integers(8, 30, 2)
    pixels = np.zeros((height, width, *channels), np.uint8)
    pixels[y : y + box_height, x : x + box_width] = 255
    return LabeledImage(pixels, np.array([[x, y, x + box_width, y + box_height]], np.float32), np.array([2], np.int32))


def compute_mask_box(mask):
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    return x, y, x + width, y + height


def create_plate(level, left, dtype=np.uint8):
    """Return the pixels of a 60-pixel-wide part on a dark background."""
    pixels = np.full((100, 160), level / 10)
    pixels[:, left : left + 60] = level
    return (pixels * np.random.default_rng(left).normal(1, 0.01, pixels.shape)).astype(dtype)


def create_pitted_plate(level=100, dtype=np.uint8):
    pixels = cv2.circle(create_plate(level, 20, dtype), (50, 40), 6, (level // 2,), -1)
    return LabeledImage(pixels, np.array([[44, 34, 57, 47]], np.float32), np.array([1], np.int32))


@pytest.mark.parametrize("channels", [(), (3,)])
def test_random_crop_contains_the_defect_and_an_aligned_box(channels):
    rng = np.random.default_rng(0)
    for _ in range(150):
        image = sample_random_crop(
            create_white_box_image(rng, channels),
            (96, 128),
            rng.uniform(0.6, 1.5),
            255,
            AugmentationConfig(exposure=0),
            rng,
        )
        assert image.pixels.shape == (128, 96, *channels) and image.class_ids.tolist() == [2]
        np.testing.assert_allclose(compute_mask_box(np.atleast_3d(image.pixels)[..., 0] > 0.5), image.boxes[0], atol=1)


def test_mosaic_and_mixup_keep_boxes_aligned():
    rng = np.random.default_rng(1)

    def sample_tile(size):
        return sample_random_crop(create_white_box_image(rng), size, 1, 255, AugmentationConfig(exposure=0), rng)

    for _ in range(40):
        mosaic, overlay = (build_mosaic((256, 192), sample_tile, rng) for _ in range(2))
        assert mosaic.pixels.shape == (192, 256) and len(mosaic.boxes) == 4
        blended = apply_mixup(mosaic, overlay, rng)
        assert len(blended.boxes) == len(blended.class_ids) == 8 and blended.boxes.dtype == np.float32
        for image, min_level in ((mosaic, 0.95), (blended, 0.38)):
            for left, top, right, bottom in np.rint(image.boxes).astype(int):
                assert image.pixels[top + 2 : bottom - 2, left + 2 : right - 2].mean() > min_level


def test_region_grows_from_a_point_to_the_defect_boundary():
    image = create_pitted_plate()
    np.testing.assert_allclose(
        find_box_at_point(image.pixels[:, 22:78], 28, 40) + np.r_[22, 0, 22, 0], image.boxes[0], atol=1
    )
    assert find_box_at_point(image.pixels[:, 22:78], 28, 80) is None
    alpha = cut_defect(image, 0).alpha
    assert alpha[14, 14] == pytest.approx(1) and alpha[6, 6] < 0.3 < alpha[6, 14]


@pytest.mark.parametrize(("level", "dtype", "full_scale"), [(100, np.uint8, 255), (1500, np.uint16, 4095)])
def test_defect_is_pasted_within_the_part_at_the_target_exposure(level, dtype, full_scale):
    rng, defect, good_pixels = (
        np.random.default_rng(2),
        cut_defect(create_pitted_plate(level, dtype), 0),
        create_plate(2 * level, 90, dtype),
    )
    original_pixels = good_pixels.copy()
    images = [
        paste_defect(defect, LabeledImage(good_pixels, *NO_BOXES), full_scale, AugmentationConfig(), rng)
        for _ in range(60)
    ]
    assert sum(image is not None for image in images) > 30
    for image in filter(None, images):
        (box,) = image.boxes
        assert box[0] >= 90 and box[2] <= 150 and image.class_ids.tolist() == [1]
        ratio = image.pixels / good_pixels
        np.testing.assert_allclose(compute_mask_box((ratio < 0.75) & (good_pixels > level)), box, atol=1.6)
        assert ratio[int(box[1::2].mean()), int(box[0::2].mean())] == pytest.approx(0.5, abs=0.06)
    np.testing.assert_array_equal(good_pixels, original_pixels)


def test_edge_defect_is_pasted_at_an_edge_without_overlap():
    pixels = np.full((80, 120), 120, np.uint8)
    pixels[:20, 50:56] = 40
    image, rng = (
        LabeledImage(pixels, np.array([[50, 0, 56, 20]], np.float32), np.array([0], np.int32)),
        np.random.default_rng(3),
    )
    box_arrays = [paste_defect(cut_defect(image, 0), image, 255, AugmentationConfig(), rng).boxes for _ in range(30)]
    assert {(round(new_box[1]) == 0, round(new_box[3]) == 80) for _, new_box in box_arrays} == {
        (True, False),
        (False, True),
    }
    assert not any(compute_box_intersections(boxes[:1], boxes[1:]).any() for boxes in box_arrays)


def test_mosaic_and_mixup_keep_class_ids_paired_with_boxes():
    rng, class_id_counter = np.random.default_rng(4), itertools.count()

    def sample_tile(size):
        class_id = next(class_id_counter)  # the box width is class_id + 1
        return LabeledImage(
            np.zeros(size[::-1], np.float32), np.float32([[0, 0, class_id + 1, 5]]), np.int32([class_id])
        )

    blended = apply_mixup(build_mosaic((128, 96), sample_tile, rng), build_mosaic((128, 96), sample_tile, rng), rng)
    assert (blended.boxes[:, 2] - blended.boxes[:, 0] - 1).tolist() == blended.class_ids.tolist() == list(range(8))


@pytest.mark.parametrize(("box_size", "grid_size"), [(20, 10), (290, 1)])
def test_cropped_defect_with_a_large_visible_area_keeps_its_label(box_size, grid_size):
    pixels, rng = np.zeros((300, 300), np.uint8), np.random.default_rng(5)
    boxes = [(x, y, x + box_size, y + box_size) for x, y in itertools.product(range(0, 30 * grid_size, 30), repeat=2)]
    for left, top, right, bottom in boxes:
        pixels[top:bottom, left:right] = 255
    image, config = (
        LabeledImage(pixels, np.float32(boxes), np.zeros(len(boxes), np.int32)),
        AugmentationConfig(scale=0, exposure=0),
    )
    for _ in range(20):
        crop = sample_random_crop(image, (96, 96), 1, 255, config, rng)
        _, _, stats, centers = cv2.connectedComponentsWithStats((crop.pixels > 0.5).astype(np.uint8))
        visible_centers = centers[1:][stats[1:, cv2.CC_STAT_AREA] > 140, None]
        assert (
            len(visible_centers)
            and ((crop.boxes[:, :2] < visible_centers) & (visible_centers < crop.boxes[:, 2:])).all(2).any(1).all()
        )
