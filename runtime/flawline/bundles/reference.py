"""The FP32 reference: ONNX Runtime on the portable graph."""

import numpy as np
import onnx

from flawline.bundles import onnx_graph
from flawline.common.imports import create_onnxruntime_session
from flawline.errors import ModelError
from flawline.imaging.frames import convert_frame_to_tensor
from flawline.inference.backend import HeadOutputs
from flawline.manifest import Manifest


class ReferenceModel:
    def __init__(self, model: bytes, manifest: Manifest) -> None:
        self._manifest = manifest
        graph = onnx_graph.convert_to_reference(onnx.load_from_string(model)).SerializeToString()
        try:  # one thread, since this often runs during training or on a line
            self._session = create_onnxruntime_session(graph, threads=1)
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
            raise ModelError(f"ONNX Runtime cannot load the model ({error})", hint="export it again") from error

    def compute_logits(self, frame: np.ndarray) -> HeadOutputs:
        """Return the box logits (anchors, 4 * bins) and class logits (anchors, classes) of a full frame."""
        box_logits, class_logits = self._session.run(
            ["box_logits", "class_logits"], {"images": convert_frame_to_tensor(frame, self._manifest)}
        )
        return box_logits[0], class_logits[0]
