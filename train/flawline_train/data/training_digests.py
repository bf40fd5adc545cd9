"""Digests of a model's training images, stored in its manifest so that sign-off on those images is detected."""

from collections.abc import Sequence

from flawline.manifest import FrameProfile
from flawline_train.data.dataset import Sample, partition_samples

_DIGEST_BYTES = 6


def add_training_digests(profile: FrameProfile, samples: Sequence[Sample]) -> FrameProfile:
    """Return a copy of `profile` that stores the digests of `samples`."""
    return profile.model_copy(update={"digests": " ".join(sorted(_truncate_digests(samples)))})


def compute_training_overlap(profile: FrameProfile, samples: Sequence[Sample]) -> float:
    """Return the fraction of the defective or of the good `samples` that were used in training, whichever is larger.

    They are counted separately because one supports the escape rate, and the other the overkill rate.
    """
    training_digests = set(profile.digests.split())
    digest_sets = map(_truncate_digests, partition_samples(samples))
    return max((len(training_digests & digests) / len(digests) for digests in digest_sets if digests), default=0)


def _truncate_digests(samples: Sequence[Sample]) -> set[str]:
    return {sample.digest[-_DIGEST_BYTES:].hex() for sample in samples if sample.digest}
