"""Compares the C++ launchers and plugins with the Python ones. The plugin tests need headers in TENSORRT_ROOT."""

import ctypes
import os
import pickle
import re
import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest

from flawline_bench.kernels.layers import TOLERANCE, ReferenceLayer, format_layer_label
from flawline_kernels.contract import ADCONV_WIDTHS, FIELDS, HAM_WIDTHS, NAMESPACE, VERSION, ADConvShape, HAMShape
from flawline_kernels.jit.compiler import CUDA_SOURCE_DIRECTORY
from support.emulation.kernels import Emulator
from support.emulation.kernels.build import build_program

TEST_DIRECTORY, PLUGIN_DIRECTORY = Path(__file__).parent, CUDA_SOURCE_DIRECTORY.with_name("plugin")
SHAPES = [
    ADConvShape(2, in_channels, *((35, 31) if out_channels <= 64 else (9, 11)), out_channels, 5)
    for in_channels, out_channels in ADCONV_WIDTHS
]
SHAPES += [HAMShape(2, channels, 9, 19) for channels in HAM_WIDTHS]
ADCONV_SHAPE, HAM_SHAPE = ADConvShape(2, 64, 9, 11, 128, 5), HAMShape(2, 64, 9, 19)
GUARD_BYTES = 256
LAYER_SOURCES = [PLUGIN_DIRECTORY / "layers.cu", TEST_DIRECTORY / "layers_host.cpp"]
PLUGIN_SOURCES = [PLUGIN_DIRECTORY / "layers.cu", PLUGIN_DIRECTORY / "plugins.cpp", TEST_DIRECTORY / "plugin_host.cpp"]
BUILD_PLAN_SCRIPT = """
import pathlib, pickle, sys
from flawline.backends.tensorrt.plugins import load_plugin_library
from flawline_export.tensorrt.builder import build_plan

load_plugin_library(pathlib.Path(sys.argv[1]))
pathlib.Path(sys.argv[2]).write_bytes(pickle.dumps(build_plan(*pickle.load(sys.stdin.buffer))))
"""
# A field's name, then its type, length and value.
SERIALIZED_FIELD_PATTERN = re.compile(rb"\0(dilation|format|linear)\0(.{12})", re.DOTALL)


@pytest.fixture
def in_process_emulator():
    with Emulator().patch_launcher() as emulator:
        yield emulator


@pytest.fixture(scope="module")
def emulated_layers():
    return load_library(build_program(LAYER_SOURCES, [PLUGIN_DIRECTORY]))


@pytest.fixture(scope="module")
def native_layers(tmp_path_factory):
    library = tmp_path_factory.mktemp("native") / "layers.so"
    flags = ["-std=c++17", "-arch=native", "-shared", "-Xcompiler=-fPIC"]
    include_flags = [f"-I{CUDA_SOURCE_DIRECTORY}", f"-I{PLUGIN_DIRECTORY}"]
    subprocess.run(["nvcc", *flags, *include_flags, *LAYER_SOURCES, "-o", library], check=True)
    return load_library(library)


@pytest.fixture(
    params=[
        ("in_process_emulator", "emulated_layers"),
        pytest.param(("cuda_device", "native_layers"), marks=pytest.mark.gpu),
    ],
    ids=["emulator", "cuda_device"],
)
def device_and_layers(request):
    return [request.getfixturevalue(name) for name in request.param]


@pytest.fixture(scope="module")
def tensorrt_headers():
    if "TENSORRT_ROOT" not in os.environ:
        pytest.skip("TENSORRT_ROOT is not set to a directory with TensorRT's headers")
    return Path(os.environ["TENSORRT_ROOT"], "include")


@pytest.fixture(scope="module")
def plugin_library(tensorrt_headers):
    return load_library(build_program(PLUGIN_SOURCES, [PLUGIN_DIRECTORY, tensorrt_headers]))


def load_library(path):
    library = ctypes.CDLL(str(path))
    for name in "describe_layers", "launch_layer", "run_plugin":
        if hasattr(library, name):
            getattr(library, name).restype = ctypes.c_char_p
    return library


def convert_to_c_array(element_type, values):
    return (element_type * len(values))(*values)


def allocate_buffers(device, layer):
    """Return pointers to the inputs, the output and the workspace. GUARD_BYTES of 0xFF follow the workspace."""
    inputs = convert_to_c_array(
        ctypes.c_void_p, [device.copy_to_device(values) for values in layer.pack_kernel_inputs()]
    )
    output = device.copy_to_device(np.full(layer.expected.shape, np.nan, np.float16))
    workspace = device.copy_to_device(np.full(layer.shape.workspace_bytes + GUARD_BYTES, 0xFF, np.uint8))
    return inputs, ctypes.c_void_p(output), ctypes.c_void_p(workspace)


def assert_output_matches_and_guard_intact(device, layer, output, workspace):
    assert layer.compute_relative_error(device.copy_to_host(output.value, layer.expected.shape, np.float16)) < TOLERANCE
    assert (device.copy_to_host(workspace.value + layer.shape.workspace_bytes, (GUARD_BYTES,), np.uint8) == 0xFF).all()


def launch_layer(library, shape_fields, *pointers):
    return library.launch_layer(convert_to_c_array(ctypes.c_int64, shape_fields), len(shape_fields), *pointers).decode()


def run_plugin(library, layer, fields, pointers, weight_shapes=None):
    shapes = [layer.shape.input_shape, *(weight_shapes or [values.shape for values in layer.pack_kernel_inputs()[1:]])]
    return library.run_plugin(
        type(layer.shape).__name__.removesuffix("Shape").encode(),
        convert_to_c_array(ctypes.c_char_p, [name.encode() for name in fields]),
        convert_to_c_array(ctypes.c_int32, fields.values()),
        len(fields),
        convert_to_c_array(ctypes.c_int64, [value for shape in shapes for value in (len(shape), *shape, 0, 0, 0)[:5]]),
        len(shapes),
        *pointers,
    ).decode()


def test_names_and_fields_match_the_contract(emulated_layers):
    descriptions = [line.split() for line in emulated_layers.describe_layers().decode().splitlines()]
    assert descriptions == [[NAMESPACE, VERSION, name, *fields] for name, fields in FIELDS.items()]


@pytest.mark.parametrize("shape", SHAPES, ids=format_layer_label)
def test_output_and_buffer_sizes_match_for_every_width(device_and_layers, shape):
    (device, library), layer = device_and_layers, ReferenceLayer(shape)
    pointers = allocate_buffers(device, layer)
    sizes = [shape.workspace_bytes, *(weights.size for weights in layer.pack_kernel_inputs()[1:])]
    assert launch_layer(library, astuple(shape), *pointers) == " ".join(map(str, sizes))
    assert_output_matches_and_guard_intact(device, layer, *pointers[1:])


@pytest.mark.parametrize(
    ("shape_fields", "output", "workspace", "message"),
    [
        ((1, 24, 8, 8, 48, 3), 256, 256, "--plugins none"),
        ((1, 96, 8, 8), 256, 256, "--plugins none"),
        ((1, 16, 8, 8, 32, 0), 256, 256, "dilation must be from 1 to 1024, got 0"),
        ((64, 1, 4096, 4096, 16, 3), 256, 256, "change the batch size or the input size"),
        ((2**40, 64, 2**40, 1), 256, 256, "change the batch size or the input size"),
        ((-1, 64, 8, 8), 256, 256, "change the batch size or the input size"),
        (astuple(ADCONV_SHAPE), 264, 256, "aligned to 16 bytes"),
        (astuple(HAM_SHAPE), 256, 0, "aligned to 16 bytes"),
    ],
)
def test_invalid_shape_or_pointer_throws(emulated_layers, shape_fields, output, workspace, message):
    pointers = convert_to_c_array(ctypes.c_void_p, [256] * 5), ctypes.c_void_p(output), ctypes.c_void_p(workspace)
    assert message in launch_layer(emulated_layers, shape_fields, *pointers)


@pytest.mark.parametrize(
    ("shape", "serialized_fields"),
    [(ADCONV_SHAPE, ["dilation=5", "format=1", "linear=2"]), (HAM_SHAPE, ["format=1"])],
    ids=["ADConv", "HAM"],
)
def test_plugin_runs_from_serialized_fields(plugin_library, in_process_emulator, shape, serialized_fields):
    layer = ReferenceLayer(shape)
    pointers = allocate_buffers(in_process_emulator, layer)
    fields = {"linear": 2, "format": 1, "dilation": 5}
    assert run_plugin(plugin_library, layer, fields, pointers).split() == serialized_fields
    assert_output_matches_and_guard_intact(in_process_emulator, layer, *pointers[1:])


def test_plugin_failure_returns_a_status_and_logs_the_reason(plugin_library, in_process_emulator, capfd):
    layer, fields = ReferenceLayer(HAM_SHAPE), {"format": 0}
    inputs, output, workspace = pointers = allocate_buffers(in_process_emulator, layer)
    assert run_plugin(plugin_library, layer, {}, pointers) == "createPlugin"
    assert "missing int32 field 'format'" in capfd.readouterr().err
    unpacked_shapes = [(1, 2, 7, 7), (8, 64, 1, 1), (64, 8, 1, 1)]
    assert run_plugin(plugin_library, layer, fields, pointers, unpacked_shapes) == "onShapeChange"
    assert "not packed" in capfd.readouterr().err
    misaligned_output = ctypes.c_void_p(output.value + 2)
    assert run_plugin(plugin_library, layer, fields, (inputs, misaligned_output, workspace)) == "enqueue"
    assert "aligned to 16 bytes" in capfd.readouterr().err


def test_cpp_and_python_plugins_build_the_same_engine(tensorrt_headers, cmake_build, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    from flawline_export.graph.torch_export import export_onnx_graph
    from flawline_export.tensorrt.builder import build_plan
    from flawline_train.models import build_network, get_network_config

    arguments = export_onnx_graph(build_network(get_network_config("ahf"), 5, 3), 3), (640, 640)
    python_plan = build_plan(*arguments)
    # Use a subprocess, since loading the library permanently replaces the Python plugins.
    command = [sys.executable, "-c", BUILD_PLAN_SCRIPT, cmake_build / "libflawline_plugins.so", tmp_path / "plan"]
    subprocess.run(command, input=pickle.dumps(arguments), check=True)
    cpp_plan = pickle.loads((tmp_path / "plan").read_bytes())
    assert cpp_plan.plugin_layers == 8
    assert (cpp_plan.layers, len(cpp_plan.content)) == (python_plan.layers, len(python_plan.content))
    serialized_fields = sorted(SERIALIZED_FIELD_PATTERN.findall(cpp_plan.content))
    assert serialized_fields == sorted(SERIALIZED_FIELD_PATTERN.findall(python_plan.content))
    assert {name.decode() for name, _ in serialized_fields} == set(FIELDS["ADConv"])
