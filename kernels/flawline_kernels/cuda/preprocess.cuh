// One launch converts a window of a raw frame to the network's planar input, and computes the full frame's FrameSums.
#pragma once

#include <cuda_fp16.h>

#include "frame_stats.cuh"

namespace flawline {

constexpr int kPreprocessThreads = 256;
constexpr int kVectorWidth = 4;  // consecutive pixels that a thread writes with one store

// The window at (x, y) is resized to content_width x content_height, and written at (left, top) in the input.
struct WindowGeometry {
  int x, y, width, height;
  int left, top, content_width, content_height;
  int input_width, input_height;
  float step_x, step_y;  // frame pixels per input pixel
};

// In pixel values at the model's bit depth.
struct IntensityScale {
  float gain;  // multiplies the frame's pixel values
  float full_scale, pad_value;
};

struct PreprocessParams {
  FrameDescriptor frame;
  WindowGeometry geometry;
  IntensityScale intensity;
  int row_step;  // stride of the sampled rows; 0 disables the frame statistics
  void* image;
  ImageState* state;
  ResultHeader* result;
  int sequence, padding;
};

template <typename T>
struct alignas(kVectorWidth * sizeof(T)) OutputVector {
  T values[kVectorWidth];
};

struct LinearTaps {
  int first, second;
  float second_weight;
};

// Clamps to the window's border, so the result equals that of a cropped copy.
__device__ __forceinline__ LinearTaps compute_linear_taps(int index, float step, int start, int length) {
  const float position = fmaxf(fmaf(index + 0.5f, step, -0.5f), 0.0f);
  const int first = min(int(position), length - 1);
  return {start + first, start + min(first + 1, length - 1), position - first};
}

template <PixelEncoding E, int Channels>
__device__ __forceinline__ void accumulate_tap(const PreprocessParams& params, int x, int y, float weight,
                                               float (&sum)[Channels]) {
  if (Channels == 1) {
    sum[0] += weight * rintf(read_gray<E>(params.frame, x, y) * params.intensity.gain);
    return;
  }
  const Pixel pixel = read_pixel<E>(params.frame, x, y);
  const int values[] = {pixel.red, pixel.green, pixel.blue};
#pragma unroll
  for (int channel = 0; channel < Channels; ++channel)
    sum[channel] += weight * rintf(values[channel] * params.intensity.gain);
}

template <PixelEncoding E, typename T, int Channels>
__device__ void letterbox_window(const PreprocessParams& params) {
  const WindowGeometry& geometry = params.geometry;
  const int vectors_per_row = geometry.input_width / kVectorWidth,
            vector_count = vectors_per_row * geometry.input_height;
  const float normalization = 1.0f / params.intensity.full_scale;
  for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < vector_count; index += gridDim.x * blockDim.x) {
    const int y = index / vectors_per_row - geometry.top,
              first_x = index % vectors_per_row * kVectorWidth - geometry.left;
    const LinearTaps y_taps = compute_linear_taps(y, geometry.step_y, geometry.y, geometry.height);
    OutputVector<T> planes[Channels];
#pragma unroll
    for (int element = 0; element < kVectorWidth; ++element) {
      const int x = first_x + element;
      const bool is_content = x >= 0 && x < geometry.content_width && y >= 0 && y < geometry.content_height;
      float sum[Channels] = {};
      if (is_content) {
        const LinearTaps x_taps = compute_linear_taps(x, geometry.step_x, geometry.x, geometry.width);
#pragma unroll(E == kMono ? 4 : 1)
        for (int corner = 0; corner < 4; ++corner) {
          const bool is_right = corner & 1, is_bottom = corner & 2;
          const float weight = (is_right ? x_taps.second_weight : 1 - x_taps.second_weight) *
                               (is_bottom ? y_taps.second_weight : 1 - y_taps.second_weight);
          accumulate_tap<E>(params, is_right ? x_taps.second : x_taps.first, is_bottom ? y_taps.second : y_taps.first,
                            weight, sum);
        }
      }
#pragma unroll
      for (int channel = 0; channel < Channels; ++channel)
        planes[channel].values[element] =
            T((is_content ? rintf(sum[channel]) : params.intensity.pad_value) * normalization);
    }
#pragma unroll
    for (int channel = 0; channel < Channels; ++channel)
      static_cast<OutputVector<T>*>(params.image)[channel * vector_count + index] = planes[channel];
  }
}

template <PixelEncoding E, typename T, int Channels>
__device__ FrameSums preprocess_encoding(const PreprocessParams& params, int* cell_means) {
  letterbox_window<E, T, Channels>(params);
  if (!params.row_step) return {};
  FrameSums sums = sum_sampled_rows<E>(params.frame, params.row_step);
  sums.max_second_difference = compute_max_second_difference<E>(params.frame, cell_means);
  return sums;
}

// The encoding is dispatched at run time, so that a new pixel format never causes a compilation.
template <typename T, int Channels>
__global__ void __launch_bounds__(kPreprocessThreads) preprocess_window(const PreprocessParams params) {
  __shared__ int cell_means[kTileColumns * kTileRows];
  __shared__ FrameSums block_sums;
  FrameSums sums;
  switch (params.frame.encoding) {
    case kMono:
      sums = preprocess_encoding<kMono, T, Channels>(params, cell_means);
      break;
    case kColor:
      sums = preprocess_encoding<kColor, T, Channels>(params, cell_means);
      break;
    case kBayer:
      sums = preprocess_encoding<kBayer, T, Channels>(params, cell_means);
      break;
    default:
      sums = preprocess_encoding<kMono12p, T, Channels>(params, cell_means);
  }
  if (params.row_step) reduce_frame_sums(sums, &block_sums, &params.state->sums);
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    params.state->result = params.result;
    params.state->sequence = params.sequence;
  }
}

}  // namespace flawline
