"""Initializing a network from another checkpoint's weights."""

from flawline_train.checkpoint import Checkpoint
from flawline_train.models import Network


def transfer_weights(source: Checkpoint, network: Network, classes: list[str]) -> tuple[int, int]:
    """Copy every compatible tensor into `network`, and return the copied and total tensor counts.

    Class outputs are matched by name, regardless of index. A new class keeps its initial weights.
    """
    source_tensors, target_tensors = source.network.state_dict(), network.state_dict()
    class_id_pairs = [
        (target_id, source.manifest.classes.index(name))
        for target_id, name in enumerate(classes)
        if name in source.manifest.classes
    ]
    copied_count = 0
    for name, target_tensor in target_tensors.items():
        source_tensor = source_tensors.get(name)
        if source_tensor is None or source_tensor.ndim != target_tensor.ndim:
            continue
        if ".class_out." in name:
            if source_tensor.shape[1:] != target_tensor.shape[1:]:
                continue
            for target_id, source_id in class_id_pairs:
                target_tensor[target_id] = source_tensor[source_id]
        elif source_tensor.shape == target_tensor.shape:
            target_tensor.copy_(source_tensor)
        elif (
            name.startswith("backbone.stem.")
            and target_tensor.ndim == 4
            and source_tensor[:, 0].shape == target_tensor[:, 0].shape
        ):
            # Converts between grayscale and color, preserving the output for grayscale frames.
            target_tensor.copy_(source_tensor.sum(1, keepdim=True) / target_tensor.shape[1])
        else:
            continue
        copied_count += 1
    return copied_count, len(target_tensors)
