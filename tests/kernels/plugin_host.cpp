// Calls a plugin in the sequence that TensorRT does, from parsing to running a deserialized engine.
#include <NvInferRuntime.h>

#include <cstring>
#include <memory>
#include <string>
#include <vector>

extern "C" nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& creator_count);

// `shapes` has one row per input: its rank, then four extents. Returns the serialized fields, or the name of the call
// that failed.
extern "C" const char* run_plugin(const char* name, const char* const* names, const int32_t* values, int field_count,
                                  const int64_t (*shapes)[5], int input_count, const void* const* inputs, void* output,
                                  void* workspace) {
  using namespace nvinfer1;
  using PluginPointer = std::unique_ptr<IPluginV3>;
  const auto get_runtime = [](const PluginPointer& plugin) {
    return static_cast<IPluginV3OneRuntime*>(plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
  };
  int32_t creator_count;
  IPluginCreatorInterface* const* creators = getCreators(creator_count);
  while (creator_count && std::strcmp(name, static_cast<IPluginCreatorV3One*>(*creators)->getPluginName()))
    ++creators, --creator_count;
  if (!creator_count) return "getCreators";
  auto* creator = static_cast<IPluginCreatorV3One*>(*creators);

  std::vector<PluginField> fields;
  for (int i = 0; i < field_count; ++i) fields.emplace_back(names[i], values + i, PluginFieldType::kINT32, 1);
  const PluginFieldCollection collection = {field_count, fields.data()};
  const PluginPointer parsed(creator->createPlugin(name, &collection, TensorRTPhase::kBUILD));
  if (!parsed) return "createPlugin";
  const PluginPointer built(parsed->clone());
  const PluginFieldCollection* serialized = get_runtime(built)->getFieldsToSerialize();
  const PluginPointer loaded(creator->createPlugin(name, serialized, TensorRTPhase::kRUNTIME));
  const PluginPointer attached(get_runtime(loaded)->attachToContext(nullptr));

  std::vector<PluginTensorDesc> tensors(input_count);
  for (int i = 0; i < input_count; ++i) {
    tensors[i].dims.nbDims = shapes[i][0];
    for (int axis = 0; axis < 4; ++axis) tensors[i].dims.d[axis] = shapes[i][1 + axis];
  }
  if (get_runtime(attached)->onShapeChange(tensors.data(), input_count, nullptr, 1)) return "onShapeChange";
  if (get_runtime(attached)->enqueue(tensors.data(), nullptr, inputs, &output, workspace, nullptr)) return "enqueue";

  static std::string text;
  text.clear();
  for (const PluginField* field = serialized->fields; field < serialized->fields + serialized->nbFields; ++field)
    text += std::string(field->name) + "=" + std::to_string(*static_cast<const int32_t*>(field->data)) + " ";
  return text.c_str();
}
