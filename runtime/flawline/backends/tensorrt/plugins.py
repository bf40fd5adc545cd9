"""The ADConv and HAM plugins for TensorRT, in Python. `flawline_kernels.contract` defines their inputs and fields."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from flawline.backends.tensorrt.library import load_tensorrt
from flawline.errors import BackendError, ModelError
from flawline_kernels.contract import FIELDS, NAMESPACE, VERSION, ADConvShape, Format, HAMShape, is_planar
from flawline_kernels.ops.adconv import launch_adconv
from flawline_kernels.ops.ham import launch_ham

_REBUILD_HINT = "build the engine with `flawline build`"
_tensorrt = load_tensorrt()
trt = _tensorrt.api


@contextmanager
def _log_exceptions() -> Iterator[None]:
    """Log exceptions to TensorRT's logger, since TensorRT reduces a plugin's exception to a status code."""
    try:
        yield
    except Exception as error:
        _tensorrt.logger.log(trt.ILogger.ERROR, str(error))
        raise


class _Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):  # type: ignore[name-defined]
    """Stores only its fields: weights are input tensors, and TensorRT allocates the workspace."""

    op_type: str
    launch_kernel: Callable[..., None]

    def __init__(self, fields: dict[str, int]) -> None:
        for interface in _Plugin.__bases__:
            interface.__init__(self)
        self.plugin_name, self.plugin_version, self.plugin_namespace = self.op_type, VERSION, NAMESPACE
        self.num_outputs = 1
        self.fields = fields
        self._plugin_fields = _create_plugin_fields(fields)  # TensorRT keeps pointers into these
        self._field_collection = trt.PluginFieldCollection(self._plugin_fields)

    def get_layer_shape(self, input_shapes: Sequence[Any]) -> ADConvShape | HAMShape:
        raise NotImplementedError

    def get_capability_interface(self, capability: Any) -> "_Plugin":
        return self

    def clone(self) -> "_Plugin":
        return type(self)(self.fields)

    def attach_to_context(self, context: Any) -> "_Plugin":
        return self.clone()

    def get_fields_to_serialize(self) -> Any:
        return self._field_collection

    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        return [trt.float16]

    def supports_format_combination(self, position: int, tensors: Sequence[Any], input_count: int) -> bool:
        tensor = tensors[position].desc
        is_chained = self.fields.get("linear", 0) & (2 if position else 1)
        is_linear = 0 < position < input_count or is_chained or is_planar(tensor.dims[1])
        expected_format = "LINEAR" if is_linear else Format(self.fields["format"]).name
        return bool(tensor.type == trt.float16 and tensor.format == getattr(trt.TensorFormat, expected_format))

    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        with _log_exceptions():
            if any(len(weight.max) > 2 for weight in inputs[1:]):
                raise ModelError(f"{self.op_type}'s weights are not packed", hint=_REBUILD_HINT)
            self.get_layer_shape([tensor.max for tensor in inputs])

    def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
        return self.get_layer_shape([tensor.max for tensor in inputs]).workspace_bytes

    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Do nothing, since `enqueue` reads the shapes on every call."""

    def set_tactic(self, tactic: int) -> None:
        """Do nothing, since the plugin has a single tactic."""

    def enqueue(
        self,
        input_tensors: Sequence[Any],
        output_tensors: Sequence[Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        with _log_exceptions():
            self.launch_kernel(
                self.get_layer_shape([tensor.dims for tensor in input_tensors]), inputs, outputs[0], workspace, stream
            )


class ADConvPlugin(_Plugin):
    op_type = "ADConv"
    launch_kernel = staticmethod(launch_adconv)

    def get_layer_shape(self, input_shapes: Sequence[Any]) -> ADConvShape:
        batch_size, channels, height, width = input_shapes[0]
        return ADConvShape(batch_size, channels, height, width, input_shapes[1][0], self.fields["dilation"])

    def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], builder: Any) -> list[Any]:
        output = trt.DimsExprs(inputs[0])
        output[1] = inputs[1][0]
        for axis in (2, 3):
            output[axis] = builder.operation(trt.DimensionOperation.CEIL_DIV, inputs[0][axis], builder.constant(2))
        return [output]


class HAMPlugin(_Plugin):
    op_type = "HAM"
    launch_kernel = staticmethod(launch_ham)

    def get_layer_shape(self, input_shapes: Sequence[Any]) -> HAMShape:
        return HAMShape(*input_shapes[0])

    def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], builder: Any) -> list[Any]:
        return [trt.DimsExprs(inputs[0])]


class _PluginCreator(trt.IPluginCreatorV3One):  # type: ignore[name-defined]
    def __init__(self, plugin_class: type[_Plugin]) -> None:
        super().__init__()
        self.name, self.plugin_version, self.plugin_namespace = plugin_class.op_type, VERSION, NAMESPACE
        self._plugin_class = plugin_class
        self._plugin_fields = _create_plugin_fields(dict.fromkeys(FIELDS[plugin_class.op_type], 0))
        self.field_names = self._field_collection = trt.PluginFieldCollection(self._plugin_fields)

    def create_plugin(self, name: str, collection: Any, phase: Any) -> _Plugin:
        field_values = {field.name: int(field.data[0]) for field in collection if field.size}
        with _log_exceptions():
            if missing_fields := [name for name in FIELDS[self.name] if name not in field_values]:
                raise ModelError(f"{self.name} has no {missing_fields[0]!r} field", hint=_REBUILD_HINT)
        return self._plugin_class({name: field_values[name] for name in FIELDS[self.name]})


def _create_plugin_fields(values: dict[str, int]) -> list[Any]:
    return [
        trt.PluginField(name, np.array([value], np.int32), trt.PluginFieldType.INT32) for name, value in values.items()
    ]


_CREATORS = [_PluginCreator(ADConvPlugin), _PluginCreator(HAMPlugin)]


def _is_registered(op_type: str) -> bool:
    with _tensorrt.capture_log():  # TensorRT logs a failed lookup as an error
        return trt.get_plugin_registry().get_creator(op_type, VERSION, NAMESPACE) is not None


def register_plugins() -> None:
    """Register the Python plugins, unless the C++ library is loaded. Either implementation runs the same engines."""
    with _tensorrt.capture_log() as log:
        for creator in _CREATORS:
            if not _is_registered(creator.name) and not trt.get_plugin_registry().register_creator(creator, NAMESPACE):
                raise BackendError(f"{_tensorrt} failed to register the {creator.name} plugin: {log.cause}")


@cache
def load_plugin_library(path: Path) -> None:
    """Use the C++ plugins instead of the Python plugins, for the rest of this process."""
    hint = "specify the libflawline_plugins library that CMake built from this version of flawline"
    if not path.is_file():
        raise ModelError("no such file", path=path, hint=hint)
    registry = trt.get_plugin_registry()
    for creator in _CREATORS:
        if _is_registered(creator.name):
            registry.deregister_creator(creator)
    with _tensorrt.capture_log() as log:
        if registry.load_library(str(path.resolve())) is None:
            raise ModelError(f"{_tensorrt} can't load it as a plugin library ({log.cause})", path=path, hint=hint)
    if missing_types := [op_type for op_type in FIELDS if not _is_registered(op_type)]:
        raise ModelError(f"the library has no version {VERSION} of the {missing_types[0]} plugin", path=path, hint=hint)
