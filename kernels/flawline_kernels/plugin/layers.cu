// Launches the kernels with the USE tilings, as ops/adconv.py and ops/ham.py do.
#include "layers.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "adconv.cuh"
#include "ham.cuh"

namespace flawline {
namespace {

constexpr int64_t MAX_DILATION = 1024, MAX_ELEMENTS = (int64_t(1) << 31) - (1 << 20);
constexpr uintptr_t ALIGNMENT = 16;

template <typename Kernel, typename... Arguments>
void enqueue_kernel(Kernel kernel, int block_count, int thread_count, cudaStream_t stream, Arguments... arguments) {
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(block_count), config.blockDim = dim3(thread_count), config.stream = stream;
  if (const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...))
    throw std::runtime_error(std::string("CUDA kernel launch failed: ") + cudaGetErrorString(status));
}

const half* get_input(const Buffers& buffers, int index) { return static_cast<const half*>(buffers.inputs[index]); }

// The two entry types of tilings.inc.
template <int IN_CHANNELS, int OUT_CHANNELS, typename FirstTile, typename SecondTile = void>
struct ADConv {
  using Shape = ADConvShape;

  static bool matches_shape(const Shape& shape) {
    return shape.in_channels == IN_CHANNELS && shape.out_channels == OUT_CHANNELS;
  }

  static void launch_kernels(const Shape& shape, const Buffers& buffers, cudaStream_t stream) {
    const ADConvSize size = {int(shape.batch), int(shape.height), int(shape.width), int(shape.dilation)};
    const half *activations = get_input(buffers, 0), *dilated = get_input(buffers, 1),
               *depthwise = get_input(buffers, 2);
    const half *pointwise = get_input(buffers, 3), *bias = get_input(buffers, 4);
    half* output = static_cast<half*>(buffers.output);
    if constexpr (std::is_void_v<SecondTile>) {
      enqueue_kernel(adconv_fused<IN_CHANNELS, OUT_CHANNELS, FirstTile>, HaloTile<FirstTile>::get_tile_count(size),
                     FirstTile::THREADS, stream, activations, dilated, depthwise, pointwise, bias, output, size);
    } else {
      half* intermediate = static_cast<half*>(buffers.workspace);
      enqueue_kernel(adconv_dilated<IN_CHANNELS, OUT_CHANNELS, FirstTile>,
                     LinearTile<OUT_CHANNELS, FirstTile>::get_tile_count(size), FirstTile::THREADS, stream, activations,
                     dilated, intermediate, size);
      enqueue_kernel(adconv_separable<OUT_CHANNELS, SecondTile>,
                     LinearTile<OUT_CHANNELS, SecondTile>::get_tile_count(size), SecondTile::THREADS, stream,
                     intermediate, depthwise, pointwise, bias, output, size);
    }
  }
};

template <int C, int PIXELS, int ROWS, int COLUMNS>
struct HAM {
  using Shape = HAMShape;

  static bool matches_shape(const Shape& shape) { return shape.channels == C; }

  static void launch_kernels(const Shape& shape, const Buffers& buffers, cudaStream_t stream) {
    const int batch = shape.batch, height = shape.height, width = shape.width;
    const HAMSize size = {batch, height, width, std::min(ceil_div(height * width, PIXELS), HAM_MAX_SPLITS)};
    const half *activations = get_input(buffers, 0), *spatial = get_input(buffers, 1);
    const half *squeeze = get_input(buffers, 2), *excite = get_input(buffers, 3);
    float* hidden = static_cast<float*>(buffers.workspace);
    float2* pooled = reinterpret_cast<float2*>(hidden + shape.batch * HAM_MAX_SPLITS * C / HAM_REDUCTION);
    enqueue_kernel(ham_pool<C, PIXELS>, batch * size.split_count, HAM_THREADS, stream, activations, squeeze, hidden,
                   pooled, size);
    enqueue_kernel(ham_gate<C, ROWS, COLUMNS>, batch * ceil_div(height, ROWS) * ceil_div(width, COLUMNS), HAM_THREADS,
                   stream, activations, spatial, excite, hidden, pooled, static_cast<half*>(buffers.output), size);
  }
};

template <typename Shape>
using Launcher = void (*)(const Shape&, const Buffers&, cudaStream_t);

std::string format_channels(const ADConvShape& shape) {
  return std::to_string(shape.in_channels) + " to " + std::to_string(shape.out_channels);
}

std::string format_channels(const HAMShape& shape) { return std::to_string(shape.channels); }

template <typename Shape>
Launcher<Shape> find_launcher(const Shape& shape) {
#define TRY(...)
#define USE(...)                                           \
  if constexpr (std::is_same_v<__VA_ARGS__::Shape, Shape>) \
    if (__VA_ARGS__::matches_shape(shape)) return __VA_ARGS__::launch_kernels;
#include "tilings.inc"
  throw std::invalid_argument(std::string(Shape::NAME) + " has no kernel for " + format_channels(shape) +
                              " channels; build with --plugins none");
}

void check_tensor_size(std::array<int64_t, 4> extents) {
  int64_t element_count = 1;
  for (const int64_t extent : extents) {
    if (extent < 1 || extent > MAX_ELEMENTS / element_count)
      throw std::invalid_argument("a tensor must have 1 to " + std::to_string(MAX_ELEMENTS) +
                                  " elements; change the batch size or the input size");
    element_count *= extent;
  }
}

// A null or misaligned pointer would cause a device fault, which invalidates the CUDA context.
void check_aligned(const void* pointer) {
  if (!pointer || reinterpret_cast<uintptr_t>(pointer) % ALIGNMENT)
    throw std::invalid_argument("buffer addresses must be non-null and aligned to " + std::to_string(ALIGNMENT) +
                                " bytes");
}

template <typename Shape>
void check_and_launch(const Shape& shape, const Buffers& buffers, cudaStream_t stream) {
  shape.check();
  std::for_each_n(buffers.inputs, Shape::INPUTS, check_aligned);
  check_aligned(buffers.output);
  if (shape.workspace_bytes()) check_aligned(buffers.workspace);
  find_launcher(shape)(shape, buffers, stream);
}

}  // namespace

void ADConvShape::check() const {
  find_launcher(*this);
  if (dilation < 1 || dilation > MAX_DILATION)
    throw std::invalid_argument("dilation must be from 1 to " + std::to_string(MAX_DILATION) + ", got " +
                                std::to_string(dilation));
  check_tensor_size({batch, in_channels, height, width});
  check_tensor_size({batch, out_channels, (height + 1) / 2, (width + 1) / 2});
}

std::array<int64_t, 4> ADConvShape::weight_counts() const {
  return {out_channels * ceil_div(9 * in_channels, 16) * 16, 9 * out_channels, out_channels * out_channels,
          out_channels};
}

size_t ADConvShape::workspace_bytes() const {
  return out_channels >= 64 ? 2 * batch * out_channels * ((height + 1) / 2) * ((width + 1) / 2) : 0;
}

void ADConvShape::launch(const Buffers& buffers, cudaStream_t stream) const {
  check_and_launch(*this, buffers, stream);
}

void HAMShape::check() const {
  find_launcher(*this);
  check_tensor_size({batch, channels, height, width});
}

std::array<int64_t, 3> HAMShape::weight_counts() const {
  return {2 * 49, channels * channels / HAM_REDUCTION, channels * channels / HAM_REDUCTION};
}

size_t HAMShape::workspace_bytes() const {
  return 4 * batch * (HAM_MAX_SPLITS * channels / HAM_REDUCTION + 2 * height * width);
}

void HAMShape::launch(const Buffers& buffers, cudaStream_t stream) const { check_and_launch(*this, buffers, stream); }

}  // namespace flawline
