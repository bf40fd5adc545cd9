"""The parity check, on backends with each known type of fault."""

import re
from dataclasses import replace

import numpy as np
import pytest

from flawline import Detector
from flawline.backends.cpu.backend import CpuBackend
from flawline.backends.cpu.loader import open_cpu_backend
from flawline.bundles.bundle import Bundle, compute_sha256
from flawline.errors import ModelError, ParityError
from flawline.inference.parity import TOLERANCES, check_parity
from flawline.loading import open_model
from flawline.tasks.detection.decode import EMPTY_DETECTIONS, Decoder, apply_sigmoid
from support.stub_model import build_stub_onnx, make_plate_frame


class FaultInjectingBackend:
    """A backend that applies `corrupt_head` to its raw head outputs, and decodes its detections from the result."""

    def __init__(self, bundle, corrupt_head, slots=(0, 1), precision=None):
        self.backend, self.decoder = open_cpu_backend(bundle), Decoder(bundle.manifest)
        self.corrupt_head, self.slots, self.precision = corrupt_head, slots, precision or self.backend.precision

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def finish_jobs(self, slot):
        (output,), (self.head,) = self.backend.finish_jobs(slot), self.backend.copy_head_outputs(slot)
        if slot in self.slots:
            self.head = self.corrupt_head(*self.head)
        with np.errstate(all="ignore"):
            return [replace(output, detections=[self.decoder(*self.head)])]

    def copy_head_outputs(self, slot):
        return [self.head]


def make_stuck_fault():
    history = []
    return lambda *head: (history.append(head), history[0])[1]


def make_delayed_fault():
    history = []
    return lambda *head: (history.append(head), history[-2:][0])[1]


FAULT_FACTORIES = {
    "zeros": lambda: lambda boxes, scores: (boxes * 0, scores * 0),
    "no detections": lambda: lambda boxes, scores: (boxes, np.minimum(scores, -2)),
    "NaN": lambda: lambda boxes, scores: (boxes, np.where(scores > 0, np.nan, scores)),
    "infinite boxes": lambda: lambda boxes, scores: (boxes + np.inf, scores),
    "classes swapped": lambda: lambda boxes, scores: (boxes, scores[:, ::-1]),
    "anchors shifted": lambda: lambda boxes, scores: (boxes, np.roll(scores, 3, 0)),
    "boxes shifted": lambda: lambda boxes, scores: (np.roll(boxes, boxes.shape[1] // 4 - 1, 1) * 2, scores),
    "stuck": make_stuck_fault,
    "one frame late": make_delayed_fault,
}


def run_parity_check(backend, bundle):
    return check_parity(backend, bundle.golden(), bundle.manifest)


@pytest.fixture(params=["stub", "trained"])
def any_bundle(request):
    return open_model(request.getfixturevalue("bundle" if request.param == "stub" else "trained_bundle"))


def test_correct_backend_passes_and_its_errors_are_reported(any_bundle):
    backend = FaultInjectingBackend(any_bundle, lambda boxes, scores: (boxes, scores + 0.02))
    assert 0.01 < run_parity_check(backend, any_bundle).logit < TOLERANCES[backend.precision].logit


@pytest.mark.parametrize("fault", FAULT_FACTORIES)
def test_faulty_backend_fails_at_the_maximum_tolerance(any_bundle, fault):
    with pytest.raises(ParityError, match="fails the parity check on golden frame"):
        run_parity_check(FaultInjectingBackend(any_bundle, FAULT_FACTORIES[fault](), precision="int8"), any_bundle)


@pytest.mark.parametrize("slot", [0, 1])
def test_one_faulty_slot_fails_the_check(bundle, slot):
    with pytest.raises(ParityError):
        run_parity_check(FaultInjectingBackend(bundle, make_stuck_fault(), slots=[slot]), bundle)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda output: {"sequence": 1}, "previous frame"),
        (lambda output: {"finite": False}, "NaN"),
        (
            lambda output: {"detections": [replace(output.detections[0], overflow=True)]},
            "do not match its decoded logits",
        ),
        (
            lambda output: {"detections": [replace(output.detections[0], boxes=output.detections[0].boxes + 3)]},
            "do not match",
        ),
    ],
)
def test_invalid_output_fails_despite_correct_logits(bundle, transform, message):
    backend = open_cpu_backend(bundle)
    finish = backend.finish_jobs
    backend.finish_jobs = lambda slot: [replace(output, **transform(output)) for output in finish(slot)]
    with pytest.raises(ParityError, match=message):
        run_parity_check(backend, bundle)


def test_score_crossing_its_threshold_within_tolerance_passes(bundle_factory):
    bundle = bundle_factory(thresholds=[0.88, 0.5])  # a speck scores 0.881
    backend = FaultInjectingBackend(bundle, lambda boxes, scores: (boxes, scores - 0.04))
    run_parity_check(backend, bundle)
    assert not len(backend.decoder(*backend.head).boxes)


def test_detector_raises_if_weights_do_not_match_the_golden_outputs(bundle):
    Detector(bundle, "cpu").close()  # populates the cache, whose entry must not apply to other weights
    model, manifest = build_stub_onnx(speck_gain=0.1), bundle.path / "manifest.json"
    (bundle.path / "model.onnx").write_bytes(model)
    manifest.write_text(manifest.read_text().replace(bundle.checksum, compute_sha256(model)))
    with pytest.raises(ParityError, match="fp32"):
        Detector(bundle.path, "cpu")


def test_single_golden_frame_detects_a_stuck_backend(bundle, tmp_path):
    single_frame_bundle = Bundle.write_directory(
        tmp_path / "single", build_stub_onnx(), bundle.manifest, [make_plate_frame((12, 44))]
    )
    with pytest.raises(ParityError):
        run_parity_check(FaultInjectingBackend(single_frame_bundle, make_stuck_fault()), single_frame_bundle)
    with pytest.raises(ModelError, match="no golden frames"):
        Bundle.write_directory(tmp_path / "none", build_stub_onnx(), bundle.manifest, [])


def test_identical_golden_outputs_log_a_warning(bundle, tmp_path, caplog):
    identical_frames_bundle = Bundle.write_directory(
        tmp_path / "identical", build_stub_onnx(), bundle.manifest, [make_plate_frame(), make_plate_frame()]
    )
    Detector(identical_frames_bundle, "cpu").close()
    assert "nearly the same output" in caplog.text


def transform_golden_logits(bundle, transform):
    """Return the bundle's golden data, with `transform` applied to the class logits."""
    golden = bundle.golden()
    return replace(golden, class_logits=transform(golden.class_logits.astype(np.float32)))


@pytest.mark.parametrize(
    ("attenuate", "corrupt_scores"),
    [
        (lambda scores: scores / 4 - 6, lambda scores: scores - 0.4),
        (lambda scores: scores - 3.5, lambda scores: np.minimum(scores, -4.5)),
    ],
    ids=["offset", "no detections"],
)
def test_tolerances_are_tightened_for_low_amplitude_outputs(bundle, attenuate, corrupt_scores):
    golden = transform_golden_logits(bundle, attenuate)
    correct_backend = FaultInjectingBackend(bundle, lambda boxes, scores: (boxes, attenuate(scores)), precision="int8")
    check_parity(correct_backend, golden, bundle.manifest)
    faulty_backend = FaultInjectingBackend(
        bundle, lambda boxes, scores: (boxes, corrupt_scores(attenuate(scores))), precision="int8"
    )
    with pytest.raises(ParityError, match="exceeds the tolerance"):
        check_parity(faulty_backend, golden, bundle.manifest)


def make_error_injector(metric, error):
    """Return a function that adds `error` to one `metric` of the stub head. Scores and boxes change only at specks."""

    def corrupt_head(boxes, scores):
        boxes, scores, speck_mask = boxes.copy(), scores.copy(), scores > 0
        if metric == "logit":
            scores[np.abs(scores + 9) < 0.01] -= error * 2**0.5  # half of the logits equal this bias
        elif metric == "score":
            scores[speck_mask] = -np.log(1 / (apply_sigmoid(scores[speck_mask]) - error) - 1)
        else:
            boxes[speck_mask.any(1)] += 2 * error  # a small box counts as two strides wide
        return boxes, scores

    return corrupt_head


@pytest.mark.parametrize(
    ("precision", "metric"),
    # The stub model's low output amplitude tightens the INT8 logit tolerance.
    [
        (name, metric)
        for name in TOLERANCES
        for metric in ("logit", "score", "box")
        if (name, metric) != ("int8", "logit")
    ],
)
def test_each_precision_uses_the_documented_tolerances(bundle, pytestconfig, precision, metric):
    manual = (pytestconfig.rootpath / "docs/runtime.md").read_text("utf-8")
    row = re.search(rf"(?im)^\| {precision} \| (?P<logit>\S+) \| (?P<score>\S+) \| (?P<box>\S+) \|$", manual)
    limit = float(row[metric])
    run_parity_check(
        FaultInjectingBackend(bundle, make_error_injector(metric, 0.7 * limit), precision=precision), bundle
    )
    with pytest.raises(ParityError, match=f": {metric} error"):
        run_parity_check(
            FaultInjectingBackend(bundle, make_error_injector(metric, 1.3 * limit), precision=precision), bundle
        )


@pytest.mark.parametrize(
    "transform",
    [
        lambda detections: EMPTY_DETECTIONS,
        lambda detections: replace(detections, class_ids=1 - detections.class_ids),
        lambda detections: replace(detections, scores=detections.scores - 0.05),
    ],
    ids=["lost", "another class", "another score"],
)
def test_detections_must_match_the_decoded_logits(bundle, transform):
    backend = open_cpu_backend(bundle)
    finish = backend.finish_jobs
    backend.finish_jobs = lambda slot: [
        replace(output, detections=[transform(*output.detections)]) for output in finish(slot)
    ]
    with pytest.raises(ParityError, match="do not match its decoded logits"):
        run_parity_check(backend, bundle)


def test_cached_model_is_parity_checked(bundle, monkeypatch):
    Detector(bundle, "cpu").close()
    heads = CpuBackend.copy_head_outputs
    monkeypatch.setattr(
        CpuBackend, "copy_head_outputs", lambda *args: [(boxes, scores - 3) for boxes, scores in heads(*args)]
    )
    with pytest.raises(ParityError):
        Detector(bundle, "cpu")
