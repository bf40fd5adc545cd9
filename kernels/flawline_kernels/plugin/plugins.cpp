// libflawline_plugins: ADConv and HAM as IPluginV3. Its engines are interchangeable with those of the Python plugins.
#include <NvInferRuntime.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <functional>
#include <new>
#include <numeric>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "layers.h"

namespace flawline {
namespace {

using namespace nvinfer1;

// No exception may propagate into TensorRT. The message goes to standard error: ILoggerFinder's ABI differs between
// TensorRT 10 and 11, so calling it would tie the library to the header version that it was built with.
template <typename Shape, typename Function>
int32_t catch_as_status(Function function) noexcept {
  try {
    function();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "flawline %s: %s\n", Shape::NAME, error.what());
    return 1;
  }
}

// One int32 for each of Shape::FIELDS. Not copyable, since TensorRT retains pointers into it.
template <typename Shape>
class Fields {
 public:
  static constexpr size_t COUNT = Shape::FIELDS.size();
  using Values = std::array<int32_t, COUNT>;

  explicit Fields(const Values& values = {}) : values_(values) {
    for (size_t i = 0; i < COUNT; ++i) fields_[i] = {Shape::FIELDS[i], &values_[i], PluginFieldType::kINT32, 1};
    collection_.nbFields = COUNT, collection_.fields = fields_.data();
  }
  Fields(const Fields&) = delete;

  static Values parse_values(const PluginFieldCollection& collection) {
    Values values;
    const PluginField *begin = collection.fields, *end = begin + collection.nbFields;
    for (size_t i = 0; i < COUNT; ++i) {
      const std::string name = Shape::FIELDS[i];
      const PluginField* field =
          std::find_if(begin, end, [&](const PluginField& candidate) { return name == candidate.name; });
      if (field == end || !field->data || field->type != PluginFieldType::kINT32 || field->length != 1)
        throw std::invalid_argument("missing int32 field '" + name + "'; build the engine with `flawline build`");
      std::memcpy(&values[i], field->data, sizeof(int32_t));  // an engine's fields may be misaligned
    }
    return values;
  }

  // Returns 0 for a field that this plugin does not define.
  int32_t operator[](const char* name) const noexcept {
    for (size_t i = 0; i < COUNT; ++i)
      if (!std::strcmp(name, Shape::FIELDS[i])) return values_[i];
    return 0;
  }

  const Values& get_values() const noexcept { return values_; }
  const PluginFieldCollection* get_collection() const noexcept { return &collection_; }

 private:
  Values values_;
  std::array<PluginField, COUNT> fields_;
  PluginFieldCollection collection_;
};

const Dims& get_dims(const PluginTensorDesc& tensor) { return tensor.dims; }
const Dims& get_dims(const DynamicPluginTensorDesc& tensor) { return tensor.max; }

// The fields are the only state: weights are inputs, and TensorRT owns the workspace.
template <typename Shape>
class Plugin final : public IPluginV3, public IPluginV3OneCore, public IPluginV3OneBuild, public IPluginV3OneRuntime {
  static constexpr bool IS_ADCONV = std::is_same_v<Shape, ADConvShape>;

 public:
  explicit Plugin(const typename Fields<Shape>::Values& values) : fields_(values) {}

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  IPluginV3* clone() noexcept override { return new (std::nothrow) Plugin(fields_.get_values()); }
  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }
  const PluginFieldCollection* getFieldsToSerialize() noexcept override { return fields_.get_collection(); }

  const char* getPluginName() const noexcept override { return Shape::NAME; }
  const char* getPluginVersion() const noexcept override { return VERSION; }
  const char* getPluginNamespace() const noexcept override { return NAMESPACE; }
  int32_t getNbOutputs() const noexcept override { return 1; }

  int32_t getOutputDataTypes(DataType* outputs, int32_t, const DataType*, int32_t) const noexcept override {
    outputs[0] = DataType::kHALF;
    return 0;
  }

  int32_t getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*, int32_t, DimsExprs* outputs,
                          int32_t, IExprBuilder& builder) noexcept override {
    return catch_as_status<Shape>([&] {
      if (input_count != Shape::INPUTS || inputs[0].nbDims != 4 || inputs[1].nbDims < 1)
        throw std::invalid_argument("expected a 4D input tensor and " + std::to_string(Shape::INPUTS - 1) +
                                    " weights; build the engine with `flawline build`");
      outputs[0] = inputs[0];
      if constexpr (IS_ADCONV) {
        outputs[0].d[1] = inputs[1].d[0];
        const IDimensionExpr& stride = *builder.constant(2);
        for (const int axis : {2, 3})
          outputs[0].d[axis] = builder.operation(DimensionOperation::kCEIL_DIV, *inputs[0].d[axis], stride);
      }
    });
  }

  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors, int32_t input_count,
                                 int32_t) noexcept override {
    const PluginTensorDesc& tensor = tensors[position].desc;
    const bool is_weight = position > 0 && position < input_count, is_chained = fields_["linear"] & (position ? 2 : 1);
    const TensorFormat channels_last = fields_["format"] == HWC ? TensorFormat::kHWC : TensorFormat::kHWC8;
    const bool is_linear = is_weight || is_chained || is_planar(tensor.dims.d[1]);
    return tensor.type == DataType::kHALF && tensor.format == (is_linear ? TensorFormat::kLINEAR : channels_last);
  }

  int32_t configurePlugin(const DynamicPluginTensorDesc* inputs, int32_t, const DynamicPluginTensorDesc*,
                          int32_t) noexcept override {
    return catch_as_status<Shape>([&] { check_inputs(inputs); });
  }

  size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t, const DynamicPluginTensorDesc*,
                          int32_t) const noexcept override {
    return get_shape(inputs).workspace_bytes();
  }

  int32_t onShapeChange(const PluginTensorDesc* inputs, int32_t, const PluginTensorDesc*, int32_t) noexcept override {
    return catch_as_status<Shape>([&] { check_inputs(inputs); });
  }

  int32_t enqueue(const PluginTensorDesc* input_tensors, const PluginTensorDesc*, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    return catch_as_status<Shape>([&] { get_shape(input_tensors).launch({inputs, outputs[0], workspace}, stream); });
  }

 private:
  template <typename Tensor>
  Shape get_shape(const Tensor* inputs) const noexcept {
    const auto& dims = get_dims(inputs[0]).d;
    if constexpr (IS_ADCONV)
      return {dims[0], dims[1], dims[2], dims[3], get_dims(inputs[1]).d[0], fields_["dilation"]};
    else
      return {dims[0], dims[1], dims[2], dims[3]};
  }

  template <typename Tensor>
  void check_inputs(const Tensor* inputs) const {
    const Shape shape = get_shape(inputs);
    shape.check();
    for (const int64_t expected_count : shape.weight_counts()) {
      const Dims& weight = get_dims(*++inputs);
      const int64_t actual_count = std::accumulate(weight.d, weight.d + weight.nbDims, int64_t(1), std::multiplies());
      if (weight.nbDims > 2 || actual_count != expected_count)
        throw std::invalid_argument("the weights are not packed; build the engine with `flawline build`");
    }
  }

  Fields<Shape> fields_;
};

template <typename Shape>
class Creator final : public IPluginCreatorV3One {
 public:
  const char* getPluginName() const noexcept override { return Shape::NAME; }
  const char* getPluginVersion() const noexcept override { return VERSION; }
  const char* getPluginNamespace() const noexcept override { return NAMESPACE; }
  const PluginFieldCollection* getFieldNames() noexcept override { return field_names_.get_collection(); }

  IPluginV3* createPlugin(const char*, const PluginFieldCollection* collection, TensorRTPhase) noexcept override {
    IPluginV3* plugin = nullptr;
    const PluginFieldCollection fields = collection ? *collection : PluginFieldCollection{};
    catch_as_status<Shape>([&] { plugin = new Plugin<Shape>(Fields<Shape>::parse_values(fields)); });
    return plugin;
  }

 private:
  Fields<Shape> field_names_;
};

}  // namespace
}  // namespace flawline

#ifdef _WIN32
#define FLAWLINE_EXPORT extern "C" __declspec(dllexport)
#else
#define FLAWLINE_EXPORT extern "C" __attribute__((visibility("default")))
#endif

// The entry points that IPluginRegistry::loadLibrary resolves.

FLAWLINE_EXPORT void setLoggerFinder(nvinfer1::ILoggerFinder*) {}

FLAWLINE_EXPORT nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  static flawline::Creator<flawline::ADConvShape> adconv;
  static flawline::Creator<flawline::HAMShape> ham;
  static const std::array<nvinfer1::IPluginCreatorInterface*, 2> creators = {&adconv, &ham};
  count = creators.size();
  return creators.data();
}
