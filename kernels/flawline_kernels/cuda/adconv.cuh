// ADConv: SiLU(pointwise(depthwise 3x3(dilated 3x3, stride 2)) + bias). contract.py defines the layouts.
//
// A layer with few channels is memory-bound, so adconv_fused keeps both intermediates in shared memory. A layer with
// many has too few pixels to occupy the GPU with all-channel tiles, so it runs adconv_dilated, then adconv_separable.
// Each block computes one tile: a loop over tiles would keep its invariants in registers, which lowers occupancy.
#pragma once

#include "gemm.cuh"

namespace flawline {

struct ADConvSize {
  int batch, height, width, dilation;  // of the input

  __host__ __device__ int get_output_height() const { return (height + 1) / 2; }
  __host__ __device__ int get_output_width() const { return (width + 1) / 2; }
  __host__ __device__ int get_output_pixel_count() const { return batch * get_output_height() * get_output_width(); }
};

// The coordinates of an output pixel, or of a halo pixel outside the output.
struct OutputPosition {
  int image, y, x;

  static __device__ __forceinline__ OutputPosition from_index(unsigned index, const ADConvSize& size) {
    const unsigned row = index / size.get_output_width();
    return {int(row / size.get_output_height()), int(row % size.get_output_height()),
            int(index % size.get_output_width())};
  }

  __device__ __forceinline__ bool is_in_bounds(const ADConvSize& size) const {
    return image < size.batch && unsigned(y) < unsigned(size.get_output_height()) &&
           unsigned(x) < unsigned(size.get_output_width());
  }
};

// Return one bit for each tap of a 3x3 filter, set if the tap is in bounds. The center (y, x) must be in bounds.
__device__ __forceinline__ unsigned compute_tap_mask(int y, int x, int dilation, int height, int width) {
  const unsigned row_mask = (x >= dilation ? 1 : 0) | 2 | (x + dilation < width ? 4 : 0);
  return row_mask * ((y >= dilation ? 1 : 0) | 8 | (y + dilation < height ? 64 : 0));
}

// The mask is 0 outside the output, so those pixels are 0: the padding of the depthwise convolution.
__device__ __forceinline__ unsigned compute_dilated_tap_mask(OutputPosition pixel, const ADConvSize& size) {
  return pixel.is_in_bounds(size) ? compute_tap_mask(2 * pixel.y, 2 * pixel.x, size.dilation, size.height, size.width)
                                  : 0;
}

// Return the offset in pixels. It is unsigned, since the offset of a masked tap may wrap around.
__device__ __forceinline__ unsigned compute_tap_offset(int tap, unsigned dilation, unsigned width) {
  return ((tap / 3 - 1) * width + tap % 3 - 1) * dilation;
}

template <typename T>
struct DilatedStage {
  SharedMatrix<T::PIXELS, T::DEPTH> pixels;
  SharedMatrix<T::CHANNELS, T::DEPTH> filters;
};

// The dilated convolution of an NCHW image. K is 9 or 27, so it is one step. `get_position(i)` locates tile pixel i.
template <int IN_CHANNELS, typename T, typename GetPosition>
__device__ __forceinline__ void convolve_planar(WarpAccumulator<T>& accumulator, DilatedStage<T>* stages,
                                                const half* input, const half* filters, const ADConvSize& size,
                                                GetPosition get_position) {
  static_assert(T::DEPTH == ceil_div(9 * IN_CHANNELS, 16) * 16);
  const unsigned plane_size = size.height * size.width;
  const auto gather_pixel = [&](int i, int) {
    const OutputPosition pixel = get_position(i);
    const unsigned tap_mask = compute_dilated_tap_mask(pixel, size);
    const unsigned center = pixel.image * IN_CHANNELS * plane_size + 2u * pixel.y * size.width + 2u * pixel.x;
    Half8 im2col_row[T::DEPTH / 8] = {};
#pragma unroll
    for (int k = 0; k < 9 * IN_CHANNELS; ++k) {
      const unsigned offset =
          center + k % IN_CHANNELS * plane_size + compute_tap_offset(k / IN_CHANNELS, size.dilation, size.width);
      const unsigned bits = tap_mask >> k / IN_CHANNELS & 1 ? __half_as_ushort(input[offset]) : 0;
      im2col_row[k / 8].pairs[k % 8 / 2] |= bits << k % 2 * 16;
    }
#pragma unroll
    for (int k = 0; k < T::DEPTH; k += 8) store_vector(stages->pixels.get_pointer(i, k), im2col_row[k / 8]);
  };
  run_pipeline<1, 1>([&](int, int) { stages->filters.template load_async<T::THREADS>(filters, T::DEPTH); },
                     [&] { for_each_item<T::PIXELS, T::THREADS>(gather_pixel); },
                     [&](int, int) { accumulator.accumulate_product(stages->pixels, stages->filters); });
}

// The dilated convolution of an NHWC tensor, as an implicit GEMM. Each step covers T::DEPTH channels of one tap.
template <int IN_CHANNELS, typename T, typename GetPosition>
__device__ __forceinline__ void convolve_channels_last(WarpAccumulator<T>& accumulator, DilatedStage<T>* stages,
                                                       const half* input, const half* filters, const ADConvSize& size,
                                                       GetPosition get_position) {
  static_assert(IN_CHANNELS % T::DEPTH == 0);
  constexpr int STEPS_PER_TAP = IN_CHANNELS / T::DEPTH, ITERATIONS = ceil_div(T::PIXELS * T::DEPTH / 8, T::THREADS);
  unsigned centers[ITERATIONS] = {}, tap_masks[ITERATIONS] = {};
  for_each_vector<T::PIXELS, T::DEPTH, T::THREADS>([&](int row, int column, int iteration) {
    const OutputPosition pixel = get_position(row);
    centers[iteration] =
        ((unsigned(pixel.image) * size.height + 2u * pixel.y) * size.width + 2u * pixel.x) * IN_CHANNELS + column;
    tap_masks[iteration] = compute_dilated_tap_mask(pixel, size);
  });
  const auto load_stage = [&](int step, int stage) {
    const int tap = step / STEPS_PER_TAP;
    const unsigned offset =
        compute_tap_offset(tap, size.dilation, size.width) * IN_CHANNELS + step % STEPS_PER_TAP * T::DEPTH;
    for_each_vector<T::PIXELS, T::DEPTH, T::THREADS>([&](int row, int column, int iteration) {
      const bool is_valid = tap_masks[iteration] >> tap & 1;
      copy_async(stages[stage].pixels.get_pointer(row, column), input + (is_valid ? centers[iteration] + offset : 0),
                 is_valid);
    });
    stages[stage].filters.template load_async<T::THREADS>(filters + step * T::DEPTH, 9 * IN_CHANNELS);
  };
  run_pipeline<9 * STEPS_PER_TAP, T::STAGES>(
      load_stage, [] {},
      [&](int, int stage) { accumulator.accumulate_product(stages[stage].pixels, stages[stage].filters); });
}

// `result` may alias `stages`. It is visible to all threads of the block on return.
template <int IN_CHANNELS, typename T, typename GetPosition>
__device__ __forceinline__ void convolve_dilated(typename WarpAccumulator<T>::Result& result, DilatedStage<T>* stages,
                                                 const half* input, const half* filters, const ADConvSize& size,
                                                 GetPosition get_position) {
  WarpAccumulator<T> accumulator;
  if constexpr (IN_CHANNELS < 8) {
    convolve_planar<IN_CHANNELS>(accumulator, stages, input, filters, size, get_position);
  } else {
    convolve_channels_last<IN_CHANNELS>(accumulator, stages, input, filters, size, get_position);
  }
  accumulator.store_result(result);
  __syncthreads();
}

__device__ __forceinline__ Half8 apply_silu(Half8 halves) {
  FloatVector<8> values = convert_to_float(halves);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] *= apply_sigmoid(values[i]);
  return convert_to_half(values);
}

// The fused kernel's 2D tile, 16 pixels wide. Its one-pixel halo is only an input of the depthwise convolution.
template <typename T>
struct HaloTile {
  static constexpr int COLUMNS = 16, ROWS = T::PIXELS / COLUMNS;

  static __host__ __device__ int get_tile_count_x(const ADConvSize& size) {
    return ceil_div(size.get_output_width(), COLUMNS - 2);
  }
  static __host__ __device__ int get_tile_count_y(const ADConvSize& size) {
    return ceil_div(size.get_output_height(), ROWS - 2);
  }
  static __host__ __device__ int get_tile_count(const ADConvSize& size) {
    return size.batch * get_tile_count_y(size) * get_tile_count_x(size);
  }
};

// The depthwise convolution, in place. Each thread computes four channels of a vertical strip of one column.
template <typename T>
__device__ __forceinline__ void convolve_depthwise_tile(typename WarpAccumulator<T>::Result& tile,
                                                        SharedMatrix<9, T::CHANNELS>& filters) {
  constexpr int COLUMNS = HaloTile<T>::COLUMNS, CHANNEL_GROUPS = T::CHANNELS / 4,
                STRIPS = T::THREADS / (COLUMNS * CHANNEL_GROUPS);
  constexpr int PIXELS_PER_THREAD = (HaloTile<T>::ROWS - 2) / STRIPS;
  static_assert(STRIPS * COLUMNS * CHANNEL_GROUPS == T::THREADS && STRIPS * PIXELS_PER_THREAD == HaloTile<T>::ROWS - 2);
  const int channel = threadIdx.x % CHANNEL_GROUPS * 4,
            x = swizzle_row<T::CHANNELS>(threadIdx.x / CHANNEL_GROUPS % COLUMNS);
  const bool is_interior = x > 0 && x < COLUMNS - 1;
  half* strip_start =
      tile.get_pointer(threadIdx.x / (COLUMNS * CHANNEL_GROUPS) * PIXELS_PER_THREAD * COLUMNS + x, channel);

  HalfVector<4> filtered[PIXELS_PER_THREAD];
  if (is_interior) {
    FloatVector<4> weights[9], sums[PIXELS_PER_THREAD] = {};
#pragma unroll
    for (int tap = 0; tap < 9; ++tap)
      weights[tap] = convert_to_float(load_vector<4>(filters.get_pointer(tap, channel)));
#pragma unroll
    for (int y = 0; y < PIXELS_PER_THREAD + 2; ++y) {
#pragma unroll
      for (int dx = 0; dx < 3; ++dx) {
        const FloatVector<4> values =
            convert_to_float(load_vector<4>(strip_start + (y * COLUMNS + dx - 1) * tile.PITCH));
#pragma unroll
        for (int dy = 0; dy < 3; ++dy)
          if (y >= dy && y - dy < PIXELS_PER_THREAD) multiply_accumulate(sums[y - dy], values, weights[3 * dy + dx]);
      }
      if (y >= 2) filtered[y - 2] = convert_to_half(sums[y - 2]);
    }
  }
  __syncthreads();
  if (is_interior) {
#pragma unroll
    for (int y = 0; y < PIXELS_PER_THREAD; ++y) store_vector(strip_start + (y + 1) * COLUMNS * tile.PITCH, filtered[y]);
  }
  __syncthreads();
}

template <int IN_CHANNELS, int OUT_CHANNELS, typename T>
__global__ void __launch_bounds__(T::THREADS, T::MIN_BLOCKS_PER_SM)
    adconv_fused(const half* __restrict__ input, const half* __restrict__ dilated, const half* __restrict__ depthwise,
                 const half* __restrict__ pointwise, const half* __restrict__ bias, half* __restrict__ output,
                 ADConvSize size) {
  static_assert(T::CHANNELS == OUT_CHANNELS);
  using Halo = HaloTile<T>;
  struct SharedStorage {
    union {
      DilatedStage<T> stages[T::STAGES];
      typename WarpAccumulator<T>::Result tile;
    };
    SharedMatrix<9, OUT_CHANNELS> depthwise;
    SharedMatrix<OUT_CHANNELS, OUT_CHANNELS> pointwise;
    BiasMatrix<OUT_CHANNELS> bias;
  };
  SharedStorage& shared = get_shared_memory<SharedStorage>();
  // These copies complete with the first pipeline step.
  shared.depthwise.template load_async<T::THREADS>(depthwise, OUT_CHANNELS);
  shared.pointwise.template load_async<T::THREADS>(pointwise, OUT_CHANNELS);
  shared.bias.template load_async<T::THREADS>(bias, 0);

  const unsigned tile_index = blockIdx.x;
  const unsigned tile_row = tile_index / Halo::get_tile_count_x(size);
  const int image = tile_row / Halo::get_tile_count_y(size);
  const int top = tile_row % Halo::get_tile_count_y(size) * (Halo::ROWS - 2),
            left = tile_index % Halo::get_tile_count_x(size) * (Halo::COLUMNS - 2);
  convolve_dilated<IN_CHANNELS, T>(shared.tile, shared.stages, input, dilated, size, [&](unsigned i) {
    return OutputPosition{image, top - 1 + int(i / Halo::COLUMNS), left - 1 + int(i % Halo::COLUMNS)};
  });
  convolve_depthwise_tile<T>(shared.tile, shared.depthwise);

  WarpAccumulator<T> accumulator;
  accumulator.accumulate_product(shared.tile, shared.pointwise);
  __syncthreads();
  accumulator.store_result(shared.tile, &shared.bias);
  __syncthreads();
  // Only interior pixels are distributed, so that no lane is inactive during the exponentials.
  for_each_vector<(Halo::ROWS - 2) * (Halo::COLUMNS - 2), OUT_CHANNELS, T::THREADS>([&](unsigned i, int channel, int) {
    const int y = i / (Halo::COLUMNS - 2), x = i % (Halo::COLUMNS - 2);
    if (top + y >= size.get_output_height() || left + x >= size.get_output_width()) return;
    const unsigned pixel = (image * size.get_output_height() + top + y) * size.get_output_width() + left + x;
    store_vector(output + (pixel * OUT_CHANNELS + channel),
                 apply_silu(load_vector(shared.tile.get_pointer((y + 1) * Halo::COLUMNS + x + 1, channel))));
  });
}

// The two-launch kernels' tile: a range of pixels, which may span rows and images, by a range of channels.
template <int OUT_CHANNELS, typename T>
struct LinearTile {
  static_assert(OUT_CHANNELS % T::CHANNELS == 0);
  static constexpr int SLICES = OUT_CHANNELS / T::CHANNELS;
  int first_pixel, first_channel;

  __device__ explicit LinearTile(unsigned tile_index)
      : first_pixel(tile_index / SLICES * T::PIXELS), first_channel(tile_index % SLICES * T::CHANNELS) {}
  static __host__ __device__ int get_tile_count(const ADConvSize& size) {
    return ceil_div(size.get_output_pixel_count(), T::PIXELS) * SLICES;
  }

  template <typename Epilogue>
  __device__ __forceinline__ void store_result(typename WarpAccumulator<T>::Result& result, half* output,
                                               const ADConvSize& size, Epilogue epilogue) const {
    for_each_vector<T::PIXELS, T::CHANNELS, T::THREADS>([&](int row, int column, int) {
      if (first_pixel + row < size.get_output_pixel_count())
        store_vector(output + unsigned((first_pixel + row) * OUT_CHANNELS + first_channel + column),
                     epilogue(load_vector(result.get_pointer(row, column))));
    });
  }
};

template <int IN_CHANNELS, int OUT_CHANNELS, typename T>
__global__ void __launch_bounds__(T::THREADS, T::MIN_BLOCKS_PER_SM)
    adconv_dilated(const half* __restrict__ input, const half* __restrict__ dilated, half* __restrict__ output,
                   ADConvSize size) {
  union SharedStorage {
    DilatedStage<T> stages[T::STAGES];
    typename WarpAccumulator<T>::Result result;
  };
  SharedStorage& shared = get_shared_memory<SharedStorage>();
  const LinearTile<OUT_CHANNELS, T> tile(blockIdx.x);
  convolve_dilated<IN_CHANNELS, T>(shared.result, shared.stages, input, dilated + tile.first_channel * 9 * IN_CHANNELS,
                                   size, [&](int i) { return OutputPosition::from_index(tile.first_pixel + i, size); });
  tile.store_result(shared.result, output, size, [](Half8 values) { return values; });
}

// The depthwise convolution of a range of pixels, in all channels. `input` is still in the L2 cache. Each thread
// computes eight channels of consecutive pixels, and masks the taps that wrap into another row or image.
template <int OUT_CHANNELS, typename T>
__device__ __forceinline__ void convolve_depthwise_linear(SharedMatrix<T::PIXELS, OUT_CHANNELS>& filtered,
                                                          const half* input, const half* depthwise, int first_pixel,
                                                          const ADConvSize& size) {
  constexpr int CHANNEL_GROUPS = OUT_CHANNELS / 8, PIXELS_PER_THREAD = T::PIXELS * CHANNEL_GROUPS / T::THREADS;
  static_assert(T::THREADS % CHANNEL_GROUPS == 0 && PIXELS_PER_THREAD * T::THREADS == T::PIXELS * CHANNEL_GROUPS);
  const int channel = threadIdx.x % CHANNEL_GROUPS * 8, first_row = threadIdx.x / CHANNEL_GROUPS * PIXELS_PER_THREAD;
  const unsigned first_index = first_pixel + first_row;

  unsigned tap_masks[PIXELS_PER_THREAD];
  OutputPosition pixel = OutputPosition::from_index(first_index, size);
#pragma unroll
  for (int i = 0; i < PIXELS_PER_THREAD; ++i) {
    tap_masks[i] = compute_tap_mask(pixel.y, pixel.x, 1, size.get_output_height(), size.get_output_width());
    if (++pixel.x == size.get_output_width())
      pixel.x = 0, pixel.y = pixel.y + 1 == size.get_output_height() ? 0 : pixel.y + 1;
  }

  FloatVector<8> sums[PIXELS_PER_THREAD] = {};
#pragma unroll
  for (int dy = 0; dy < 3; ++dy) {
    FloatVector<8> weights[3];
#pragma unroll
    for (int dx = 0; dx < 3; ++dx)
      weights[dx] = convert_to_float(load_vector(depthwise + (3 * dy + dx) * OUT_CHANNELS + channel));
#pragma unroll
    for (int i = 0; i < PIXELS_PER_THREAD + 2; ++i) {
      const unsigned index = first_index + compute_tap_offset(3 * dy, 1, size.get_output_width()) + i;
      const FloatVector<8> values = convert_to_float(
          load_vector(input + (min(index, size.get_output_pixel_count() - 1u) * OUT_CHANNELS + channel)));
#pragma unroll
      for (int dx = 0; dx < 3; ++dx)
        if (i >= dx && i - dx < PIXELS_PER_THREAD && tap_masks[i - dx] >> (3 * dy + dx) & 1)
          multiply_accumulate(sums[i - dx], values, weights[dx]);
    }
  }
#pragma unroll
  for (int i = 0; i < PIXELS_PER_THREAD; ++i)
    store_vector(filtered.get_pointer(first_row + i, channel), convert_to_half(sums[i]));
}

template <int OUT_CHANNELS, typename T>
__global__ void __launch_bounds__(T::THREADS, T::MIN_BLOCKS_PER_SM)
    adconv_separable(const half* input, const half* depthwise, const half* pointwise, const half* bias, half* output,
                     ADConvSize size) {
  static_assert(OUT_CHANNELS % T::DEPTH == 0);
  struct SharedStorage {
    union {
      SharedMatrix<T::PIXELS, OUT_CHANNELS> filtered;
      typename WarpAccumulator<T>::Result result;
    };
    SharedMatrix<T::CHANNELS, T::DEPTH> stages[T::STAGES];
    BiasMatrix<T::CHANNELS> bias;
  };
  SharedStorage& shared = get_shared_memory<SharedStorage>();
  const LinearTile<OUT_CHANNELS, T> tile(blockIdx.x);
  shared.bias.template load_async<T::THREADS>(bias + tile.first_channel, 0);  // completes with step 0
  WarpAccumulator<T> accumulator;
  run_pipeline<OUT_CHANNELS / T::DEPTH, T::STAGES>(
      [&](int step, int stage) {
        shared.stages[stage].template load_async<T::THREADS>(
            pointwise + tile.first_channel * OUT_CHANNELS + step * T::DEPTH, OUT_CHANNELS);
      },
      [&] {
        __syncthreads();  // without this, or with __restrict__, ptxas may move the copies after the convolution
        convolve_depthwise_linear<OUT_CHANNELS, T>(shared.filtered, input, depthwise, tile.first_pixel, size);
      },
      [&](int step, int stage) {
        accumulator.accumulate_product(shared.filtered, shared.stages[stage], step * T::DEPTH);
      });
  accumulator.store_result(shared.result, &shared.bias);
  __syncthreads();
  tile.store_result(shared.result, output, size, [](Half8 values) { return apply_silu(values); });
}

}  // namespace flawline
