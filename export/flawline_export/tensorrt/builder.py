"""Builds one TensorRT plan, and verifies its plugin layers and precision from the builder's log."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnx import ModelProto

from flawline.backends.cuda.devices import get_gpu_info, get_gpu_unavailable_reason
from flawline.backends.tensorrt.library import TensorRT, load_tensorrt
from flawline.errors import BackendError, ConfigError
from flawline.imaging.geometry import Size
from flawline.manifest import Precision
from flawline_export.tensorrt import build_log
from flawline_export.tensorrt.build_log import EngineLayer
from flawline_export.tensorrt.lowering import count_plugin_launches, get_plugin_nodes, lower_graph
from flawline_kernels.contract import Format


@dataclass(frozen=True)
class EnginePlan:
    content: bytes
    plugin_layers: int
    layers: list[EngineLayer]  # empty for TensorRT itself, whose log has a different format
    kernel_count: int | None = None  # launches per inference; None if `layers` is empty


def build_plan(
    model: ModelProto,
    size: Size,
    precision: Precision = "fp16",
    use_plugins: bool = True,
    batch_size: int = 1,
    gpus: Sequence[str] = (),
) -> EnginePlan:
    """Lower and compile a bundle's graph. `gpus` is the result of `resolve_target_gpus`."""
    tensorrt = load_tensorrt()
    plugin_format = Format.HWC if tensorrt.is_rtx else Format.HWC8
    if use_plugins:
        from flawline.backends.tensorrt.plugins import register_plugins

        register_plugins()
    lowered_model = lower_graph(model, batch_size, size, precision, plugin_format if use_plugins else None)
    plan = compile_graph(lowered_model, precision, gpus)
    if plan.plugin_layers != (expected_count := len(get_plugin_nodes(lowered_model))):
        raise BackendError(
            f"{tensorrt} built {plan.plugin_layers} of the {expected_count} plugin layers",
            hint="build with --plugins none",
        )
    check_precision(plan.layers, precision)
    if not plan.layers:
        return plan
    launch_count = sum(layer.layer_type not in build_log.STREAM_EVENT_TYPES for layer in plan.layers)
    native_count = launch_count - plan.plugin_layers
    return replace(plan, kernel_count=native_count + (count_plugin_launches(model) if use_plugins else 0))


def compile_graph(model: ModelProto, precision: Precision, gpus: Sequence[str]) -> EnginePlan:
    """Run TensorRT's parser and builder on a graph that has fixed shapes and its final element types."""
    tensorrt = load_tensorrt()
    api = tensorrt.api
    with tensorrt.capture_log() as log:
        try:
            builder = api.Builder(tensorrt.logger)
        except TypeError as error:  # the bindings raise this for a null builder
            raise BackendError(
                f"{tensorrt} requires a working GPU to build ({log.cause})", hint="build on one, or use TensorRT-RTX"
            ) from error
        network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = api.OnnxParser(network, tensorrt.logger)
        if not parser.parse(model.SerializeToString()):
            raise BackendError(f"{tensorrt} cannot parse the graph: {log.cause}")
        config = builder.create_builder_config()
        config.profiling_verbosity = api.ProfilingVerbosity.DETAILED
        if precision == "fp32":
            config.clear_flag(api.BuilderFlag.TF32)
        log.errors.clear()
        if tensorrt.is_rtx:
            config.set_flag(api.BuilderFlag.REQUIRE_USER_ALLOCATION)  # required for stream capture
            if gpus:
                _set_target_gpus(tensorrt, config, gpus)
            content = builder.build_serialized_network(network, config)
        else:
            content = _build_with_timing_cache(tensorrt, builder, network, config)
        if content is None:
            raise BackendError(f"{tensorrt} failed to build the engine: {log.cause}")
    layers = build_log.parse_layers(log) if tensorrt.is_rtx else []
    if layers:
        plugin_count = sum(layer.layer_type == build_log.PLUGIN_TYPE for layer in layers)
    else:
        plugin_count = sum(network.get_layer(index).type.name == "PLUGIN_V3" for index in range(network.num_layers))
    return EnginePlan(bytes(content), plugin_count, layers)


def check_precision(layers: Sequence[EngineLayer], precision: Precision) -> None:
    element_types = {
        dtype for layer in layers if layer.layer_type in build_log.CONVOLUTION_TYPES for dtype in layer.inputs.values()
    }
    expected_type = build_log.DTYPE_NAMES[precision]
    if element_types and (
        expected_type not in element_types or (precision == "fp16" and build_log.DTYPE_NAMES["fp32"] in element_types)
    ):
        raise BackendError(
            f"the engine's convolutions were built in {', '.join(sorted(element_types))}, not {precision}",
            hint="select another precision",
        )


def resolve_target_gpus(requested_gpus: Sequence[str]) -> list[str]:
    """Return the engine's target architectures. An empty list selects TensorRT-RTX's default: Ampere and later."""
    tensorrt = load_tensorrt()
    local_gpus = [] if get_gpu_unavailable_reason() else [get_gpu_info().architecture]
    names = [name for text in requested_gpus for name in text.lower().replace(",", " ").split()]
    gpus = sorted({"sm_" + re.sub(r"^sm_?|\.", "", name) for name in names})
    if not tensorrt.is_rtx:
        if gpus and gpus != local_gpus:
            raise ConfigError(f"--gpu: {tensorrt} builds only for the local GPU", hint="build on the target machine")
        return local_gpus
    supported_gpus = _get_compute_capabilities(tensorrt.api)
    if local_gpus and local_gpus[0] not in supported_gpus and gpus in ([], local_gpus):
        return local_gpus  # built as ComputeCapability.CURRENT, which can't be combined with other targets
    for gpu in gpus:
        if gpu not in supported_gpus:
            raise ConfigError(
                f"--gpu {gpu}: {tensorrt} supports {', '.join(supported_gpus)}",
                hint=f"specify one of those, or build on the {gpu} machine without --gpu",
            )
    return gpus or [gpu for gpu in local_gpus if gpu == "sm_75"]


def _get_compute_capabilities(api: Any) -> dict[str, Any]:
    return {f"sm_{name[2:]}": value for name, value in api.ComputeCapability.__members__.items() if name[:2] == "SM"}


def _set_target_gpus(tensorrt: TensorRT, config: Any, gpus: Sequence[str]) -> None:
    config.num_compute_capabilities = len(gpus)
    for index, gpu in enumerate(gpus):
        capability = _get_compute_capabilities(tensorrt.api).get(gpu, tensorrt.api.ComputeCapability.CURRENT)
        if not config.set_compute_capability(capability, index):
            raise BackendError(f"{tensorrt} cannot build for {gpu}", hint="specify another --gpu")


def _build_with_timing_cache(tensorrt: TensorRT, builder: Any, network: Any, config: Any) -> Any:
    """Build the plan and cache TensorRT's kernel timings, which take minutes to measure on the GPU."""
    cache_entry = tensorrt.get_cache_entry("timing")
    cache = config.create_timing_cache(cache_entry.read_bytes() or b"")
    if cache is None or not config.set_timing_cache(cache, ignore_mismatch=False):  # corrupt, or from another GPU
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, ignore_mismatch=False)
    content = builder.build_serialized_network(network, config)
    if content is not None:
        cache_entry.write_bytes(bytes(config.get_timing_cache().serialize()))
    return content
