"""Compares the ADConv and HAM kernels with their PyTorch definitions."""

from dataclasses import replace

import numpy as np
import pytest

from flawline_bench.kernels.layers import TOLERANCE, ReferenceLayer, get_ahf_layer_shapes
from flawline_kernels.contract import ADCONV_WIDTHS, HAM_MAX_SPLITS, HAM_WIDTHS, ADConvShape, HAMShape
from flawline_kernels.errors import KernelError, UnsupportedShapeError

# Odd sizes that span several tiles on each axis, with partial tiles at the borders.
SHAPES_BY_WIDTH = [
    *(
        ADConvShape(2, in_channels, *((47, 33) if out_channels <= 64 else (13, 9)), out_channels)
        for in_channels, out_channels in ADCONV_WIDTHS
    ),
    *(HAMShape(2, channels, 19, 17) for channels in HAM_WIDTHS),
]
# One shape per code path: planar, fused and two-launch ADConv, and HAM.
SHAPES_BY_CODE_PATH = [ADConvShape(3, 3, 35, 31, 16), ADConvShape(3, 16, 35, 31, 32), ADConvShape(3, 64, 11, 9, 128)]
SHAPES_BY_CODE_PATH += [HAMShape(3, 128, 11, 9)]
ALTERNATIVE_TILINGS = [(shape, tiling) for shape in SHAPES_BY_WIDTH for tiling in ReferenceLayer(shape).tilings[1:]]


def format_test_id(value):
    return getattr(value, "text", None) or f"{type(value).__name__}{tuple(vars(value).values())}"


def run_layer(device, layer, tiling=None, inputs=None):
    """The output and the workspace are initialized to NaN, to expose uninitialized reads and missing writes."""
    pointers = [device.copy_to_device(array) for array in inputs or layer.pack_kernel_inputs()]
    output = device.copy_to_device(np.full(layer.expected.shape, np.nan, np.float16))
    workspace_bytes = layer.shape.workspace_bytes
    workspace = workspace_bytes and device.copy_to_device(np.full(workspace_bytes, 0xFF, np.uint8))
    layer.launch_layer_kernels(pointers, output, workspace, 0, tiling)
    return device.copy_to_host(output, layer.expected.shape, np.float16)


def assert_matches_reference(device, shape, tiling=None):
    layer = ReferenceLayer(shape)
    assert layer.compute_relative_error(run_layer(device, layer, tiling)) < TOLERANCE


@pytest.mark.parametrize("shape", SHAPES_BY_WIDTH, ids=format_test_id)
def test_default_tiling_matches_the_reference(device, shape):
    assert_matches_reference(device, shape)


@pytest.mark.parametrize(("shape", "tiling"), ALTERNATIVE_TILINGS, ids=format_test_id)
def test_alternative_tiling_matches_the_reference(device, shape, tiling):
    assert_matches_reference(device, shape, tiling)


@pytest.mark.parametrize("shape", SHAPES_BY_CODE_PATH, ids=format_test_id)
@pytest.mark.parametrize(("height", "width"), [(1, 1), (2, 61), (59, 1), (28, 28), (16, 30)])
def test_thin_and_tile_aligned_sizes_match_the_reference(device, shape, height, width):
    assert_matches_reference(device, replace(shape, batch=2, height=height, width=width))


@pytest.mark.parametrize("shape", SHAPES_BY_CODE_PATH[:3], ids=format_test_id)
@pytest.mark.parametrize("dilation", [1, 2, 7, 1024])
def test_dilation_matches_the_reference(device, shape, dilation):
    assert_matches_reference(device, replace(shape, batch=1, dilation=dilation))


@pytest.mark.parametrize("shape", SHAPES_BY_CODE_PATH, ids=format_test_id)
def test_output_is_bit_identical_across_batch_sizes(device, shape):
    batch_layer = ReferenceLayer(shape)
    activations, *weights = batch_layer.pack_kernel_inputs()
    single_output = run_layer(device, ReferenceLayer(replace(shape, batch=1)), inputs=[activations[1:2], *weights])
    np.testing.assert_array_equal(single_output[0], run_layer(device, batch_layer)[1])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [*get_ahf_layer_shapes(640), *get_ahf_layer_shapes(1280)], ids=format_test_id)
def test_network_shapes_match_the_reference_and_are_deterministic(cuda_device, shape):
    """These shapes occupy every SM, so a data race makes the outputs differ between runs."""
    layer = ReferenceLayer(shape)
    first_output = run_layer(cuda_device, layer)
    assert layer.compute_relative_error(first_output) < TOLERANCE
    for _ in range(5):
        np.testing.assert_array_equal(run_layer(cuda_device, layer), first_output)


@pytest.mark.parametrize("shape", SHAPES_BY_CODE_PATH, ids=format_test_id)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_input_propagates_only_to_its_image(device, shape, value):
    layer = ReferenceLayer(shape)
    inputs = layer.pack_kernel_inputs()
    inputs[0][1, 0, 0, 0] = value
    is_finite = np.isfinite(run_layer(device, layer, inputs=inputs)).all(axis=(1, 2, 3))
    assert is_finite.tolist() == [True, False, True]


def test_ham_pools_a_large_bright_image_without_overflow(device):
    layer = ReferenceLayer(HAMShape(1, 64, 183, 181))
    # Each split runs more than one iteration.
    assert layer.shape.height * layer.shape.width > HAM_MAX_SPLITS * layer.tilings[0].tile_sizes[0]
    layer.activations.mul_(4)  # channel sums exceed the FP16 maximum
    assert layer.activations.sum((2, 3)).max() > 65504
    assert layer.compute_relative_error(run_layer(device, layer)) < TOLERANCE


def test_ham_max_pools_negative_channels(device):
    layer = ReferenceLayer(HAMShape(1, 64, 9, 7))
    layer.activations.copy_((-1 - layer.activations.abs()).half())
    assert layer.compute_relative_error(run_layer(device, layer)) < TOLERANCE


def test_one_zeroed_weight_exceeds_the_tolerance(emulator):
    layer = ReferenceLayer(ADConvShape(1, 64, 11, 9, 128))
    inputs = layer.pack_kernel_inputs()
    inputs[1].flat[np.abs(inputs[1]).argmax()] = 0
    assert layer.compute_relative_error(run_layer(emulator, layer, inputs=inputs)) > TOLERANCE


@pytest.mark.parametrize("shape", SHAPES_BY_CODE_PATH[2:], ids=format_test_id)
@pytest.mark.parametrize(("output", "workspace"), [(264, 256), (256, 0)])
def test_invalid_pointer_raises_before_any_launch(emulator, shape, output, workspace):
    layer = ReferenceLayer(shape)
    with pytest.raises(KernelError, match="non-null and aligned to 16 bytes"):
        layer.launch_layer_kernels([256] * len(layer.pack_kernel_inputs()), output, workspace, 0, None)
    assert not emulator.launched_kernels


@pytest.mark.parametrize(
    ("create_shape", "message"),
    [
        (lambda: ADConvShape(1, 24, 8, 8, 48), "24 to 48 channels.*--plugins none"),
        (lambda: ADConvShape(1, 16, 8, 8, 32, dilation=0), "dilation must be .*, got 0"),
        # Only the output is too large.
        (lambda: ADConvShape(64, 1, 4096, 4096, 16), r"got shape \(64, 16, 2048, 2048\)"),
        (lambda: HAMShape(1, 96, 8, 8), "96 channels"),
        (lambda: HAMShape(0, 64, 8, 8), r"got shape \(0, 64, 8, 8\)"),
    ],
)
def test_unsupported_shape_raises(create_shape, message):
    with pytest.raises(UnsupportedShapeError, match=message):
        create_shape()
