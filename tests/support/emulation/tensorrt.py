"""Emulates TensorRT's runtime, which needs a GPU, on the emulated device.

The real builder creates the plans. Executing a plan runs its source graph: ONNX Runtime runs the native layers, and
each plugin receives TensorRT's call sequence, from its serialized fields to `enqueue`, in the formats that it supports.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
from cupy.cuda import runtime

from flawline.bundles import onnx_graph
from flawline.common.imports import import_onnxruntime
from flawline_export.tensorrt import builder, engines
from flawline_export.tensorrt.lowering import get_plugin_nodes


class EmulatedTensorRT:
    """`graphs` maps each plan that was built to its graph. `caches` lists the runtime caches that were deserialized."""

    def __init__(self, tensorrt, device, monkeypatch):
        self.tensorrt, self.api, self.device = tensorrt, tensorrt.api, device
        self.graphs, self.caches = {}, []
        self._original_lower, self._original_build_plan = builder.lower_graph, builder.build_plan
        monkeypatch.setattr(builder, "lower_graph", self._record_graph)
        monkeypatch.setattr(engines, "build_plan", self._record_plan)
        monkeypatch.setattr(self.api, "Runtime", partial(self._create_runtime, self.api.Runtime))

    def _record_graph(self, *arguments):
        self._lowered_graph = self._original_lower(*arguments)
        return self._lowered_graph

    def _record_plan(self, *arguments):
        plan = self._original_build_plan(*arguments)
        self.graphs[plan.content] = self._lowered_graph
        return plan

    def _create_runtime(self, real_class, logger):
        return _create_stub(real_class, deserialize_cuda_engine=self._deserialize_engine)

    def _deserialize_engine(self, serialized_plan):
        if serialized_plan not in self.graphs:
            return self.tensorrt.logger.log(self.api.ILogger.ERROR, "Serialization assertion failed")
        network = _Network(self.graphs[serialized_plan])
        cache = _create_stub(self.api.IRuntimeCache, deserialize=self.caches.append, serialize=lambda: b"compiled")
        config = _create_stub(self.api.IRuntimeConfig, create_runtime_cache=lambda: cache, set_runtime_cache=bool)
        return _create_stub(
            self.api.ICudaEngine,
            get_tensor_shape=lambda name: self.api.Dims(network.sample_tensors[name].shape),
            get_tensor_dtype=lambda name: (
                self.api.float16 if network.sample_tensors[name].itemsize == 2 else self.api.float32
            ),
            create_runtime_config=lambda: config,
            create_execution_context=lambda config: self._create_context(network),
        )

    def _create_context(self, network):
        addresses, values = {}, {name: network.sample_tensors[name] for name in network.zero_inputs}
        layers = [_PluginLayer(self.api, self.device, node, network) for node in network.plugins]

        def view_tensor(name):
            sample = network.sample_tensors[name]
            return self.device.view_memory(addresses[name], sample.shape, sample.dtype)

        def run_native_layers():
            values[onnx_graph.INPUT_NAME] = view_tensor(onnx_graph.INPUT_NAME).copy()
            values.update(network.run_session(values))

        def execute_network(stream):
            enqueue_work = partial(self.device.enqueue_work, stream)
            for layer in layers:
                enqueue_work(run_native_layers)
                if not layer.enqueue_plugin(stream, values):
                    return False
            enqueue_work(run_native_layers)
            for name in onnx_graph.OUTPUT_NAMES:
                enqueue_work(lambda name=name: np.copyto(view_tensor(name), values[name]))
            return True

        return _create_stub(
            self.api.IExecutionContext,
            set_tensor_address=lambda name, address: addresses.update({name: address}) is None,
            execute_async_v3=execute_network,
        )


def _create_stub(real_class, **methods):
    """Return an object with `methods`, after checking that `real_class` has methods of those names."""
    assert all(hasattr(real_class, name) for name in methods)
    return SimpleNamespace(**methods)


class _Network:
    """The graph without its plugin nodes. `sample_tensors` has an array for each of its inputs and outputs."""

    def __init__(self, model):
        self.plugins, self.weights = get_plugin_nodes(model), onnx_graph.get_initializer_arrays(model)
        model = onnx_graph.copy_onnx_model(model)
        onnx_graph.assign_repeated_field(model.graph.node, [node for node in model.graph.node if not node.domain])
        element_type = model.graph.input[0].type.tensor_type.elem_type
        for node in self.plugins:
            inferred_graph = onnx.shape_inference.infer_shapes(model).graph
            source = next(
                value for value in (*inferred_graph.input, *inferred_graph.value_info) if value.name == node.input[0]
            )
            shape = [dim.dim_value for dim in source.type.tensor_type.shape.dim]
            if node.op_type == "ADConv":
                shape[1:] = len(self.weights[node.input[1]]), shape[2] // 2, shape[3] // 2
            model.graph.input.append(onnx.helper.make_tensor_value_info(node.output[0], element_type, shape))
        model.graph.output.extend(onnx.ValueInfoProto(name=node.input[0]) for node in self.plugins)
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
        self.zero_inputs = {value.name: np.zeros(value.shape, dtype) for value in self._session.get_inputs()}
        self.sample_tensors = self.zero_inputs | self.run_session(self.zero_inputs)

    def run_session(self, values):
        results = self._session.run(None, {name: values[name] for name in self.zero_inputs})
        return dict(zip((value.name for value in self._session.get_outputs()), results, strict=True))


class _PluginLayer:
    def __init__(self, api, device, node, network):
        self._device, self._tensor_names = device, (node.input[0], node.output[0])
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        creator = api.get_plugin_registry().get_creator(
            node.op_type, attributes["plugin_version"], attributes["plugin_namespace"]
        )
        field_values = {field.name: np.array([attributes[field.name]], np.int32) for field in creator.field_names}
        fields = [api.PluginField(name, value, api.PluginFieldType.INT32) for name, value in field_values.items()]
        build_plugin = creator.create_plugin(node.name, api.PluginFieldCollection(fields), api.TensorRTPhase.BUILD)
        runtime_plugin = creator.create_plugin(
            node.name, build_plugin.get_fields_to_serialize(), api.TensorRTPhase.RUNTIME
        )
        self._plugin = runtime_plugin.attach_to_context(None)

        arrays = [network.weights.get(name, network.sample_tensors.get(name)) for name in (*node.input, *node.output)]
        tensors = [api.DynamicPluginTensorDesc() for _ in arrays]
        self._pointers, self._views = [runtime.malloc(array.nbytes) for array in arrays], []
        for position, (array, tensor, pointer) in enumerate(zip(arrays, tensors, self._pointers, strict=True)):
            tensor.max, tensor.desc.dims, tensor.desc.type = api.Dims(array.shape), api.Dims(array.shape), api.float16
            tensor.desc.format = api.TensorFormat.LINEAR
            if build_plugin.supports_format_combination(position, tensors, len(node.input)):
                self._views.append(device.view_memory(pointer, array.shape, np.float16))
            else:
                tensor.desc.format = api.TensorFormat.HWC
                assert build_plugin.supports_format_combination(position, tensors, len(node.input))
                channels_last = device.view_memory(pointer, array.transpose(0, 2, 3, 1).shape, np.float16)
                self._views.append(channels_last.transpose(0, 3, 1, 2))
            self._views[-1][...] = array
        workspace_bytes = build_plugin.get_workspace_size(tensors[:-1], tensors[-1:])
        self._workspace, self._tensors = workspace_bytes and runtime.malloc(workspace_bytes), tensors

    def enqueue_plugin(self, stream, values):
        (input_name, output_name), (*input_pointers, output_pointer) = self._tensor_names, self._pointers
        descriptors = [tensor.desc for tensor in self._tensors]
        self._device.enqueue_work(stream, lambda: np.copyto(self._views[0], values[input_name]))
        try:
            self._plugin.enqueue(
                descriptors[:-1], descriptors[-1:], input_pointers, [output_pointer], self._workspace, stream
            )
        except Exception:
            return False
        self._device.enqueue_work(stream, lambda: values.update({output_name: self._views[-1].copy()}))
        return True
