// HAM: X * spatial gate(X) * channel gate(X), in two passes over X. contract.py defines the layouts.
//
// ham_pool computes each pixel's maximum and mean, and the channel sums of each split (subset of pixels) of an image.
// The channel gate's first layer is linear, so each split applies it to its own sums and writes an eighth as many
// values. ham_gate reduces the splits in a fixed order, so results are deterministic.
#pragma once

#include "common.cuh"

namespace flawline {

constexpr int HAM_THREADS = 256, HAM_MAX_SPLITS = 256, HAM_REDUCTION = 8;

// For __launch_bounds__. Without it, ptxas chooses its own occupancy target and may spill registers to meet it.
__host__ __device__ constexpr int get_ham_min_blocks_per_sm(int channels) { return channels <= 256 ? 2 : 1; }

struct HAMSize {
  int batch, height, width;
  int split_count;  // per image, from 1 to HAM_MAX_SPLITS
};

// Butterfly reductions over each aligned group of LANES lanes.
template <int LANES>
__device__ __forceinline__ float reduce_lanes_sum(float value) {
#pragma unroll
  for (int lane_mask = 1; lane_mask < LANES; lane_mask *= 2) value += __shfl_xor_sync(~0u, value, lane_mask);
  return value;
}

template <int LANES>
__device__ __forceinline__ float reduce_lanes_max(float value) {
#pragma unroll
  for (int lane_mask = 1; lane_mask < LANES; lane_mask *= 2)
    value = fmaxf(value, __shfl_xor_sync(~0u, value, lane_mask));
  return value;
}

__device__ __forceinline__ float compute_dot_product(Half8 halves, const float* floats) {
  const FloatVector<8> values = convert_to_float(halves);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) sum += values[i] * floats[i];
  return sum;
}

// Each block reduces one split, PIXELS pixels per iteration. `hidden` is (batch, split_count, C / 8); `pooled` is each
// pixel's maximum and mean.
template <int C, int PIXELS>
__global__ void __launch_bounds__(HAM_THREADS, get_ham_min_blocks_per_sm(C))
    ham_pool(const half* __restrict__ input, const half* __restrict__ squeeze, float* __restrict__ hidden,
             float2* __restrict__ pooled, HAMSize size) {
  // LANES lanes process one pixel, VECTORS vectors each. Eight lanes compute each hidden unit.
  constexpr int LANES = C < 256 ? C / 8 : 32, VECTORS = C / 8 / LANES, GROUPS = HAM_THREADS / LANES;
  constexpr int ITERATIONS = PIXELS / GROUPS, HIDDEN_UNITS = C / HAM_REDUCTION;
  static_assert(PIXELS % GROUPS == 0);
  struct __align__(16) SharedStorage {
    float sums[GROUPS][C];
    float channel_sums[C];
  };
  SharedStorage& shared = get_shared_memory<SharedStorage>();
  const int lane = threadIdx.x % LANES, group = threadIdx.x / LANES, pixel_count = size.height * size.width;

  Half8 weights[ceil_div(8 * HIDDEN_UNITS, HAM_THREADS)][C / 64];  // prefetched, to overlap the pixel loads
  for_each_item<8 * HIDDEN_UNITS, HAM_THREADS>([&](unsigned item, int iteration) {
#pragma unroll
    for (int k = 0; k < C / 64; ++k)
      weights[iteration][k] = load_vector(squeeze + item / 8 * C + 64 * k + item % 8 * 8);
  });

  const unsigned block_index = blockIdx.x;
  const int image_offset = block_index / size.split_count * pixel_count;
  FloatVector<8> sums[VECTORS] = {};
  for (int first_pixel = block_index % size.split_count * PIXELS; first_pixel < pixel_count;
       first_pixel += size.split_count * PIXELS) {
    Half8 vectors[ITERATIONS][VECTORS] = {};
#pragma unroll
    for (int i = 0; i < ITERATIONS * VECTORS; ++i) {
      const int pixel = first_pixel + i / VECTORS * GROUPS + group, channel = (i % VECTORS * LANES + lane) * 8;
      if (pixel < pixel_count)
        vectors[i / VECTORS][i % VECTORS] = load_vector(input + unsigned((image_offset + pixel) * C + channel));
    }
#pragma unroll
    for (int iteration = 0; iteration < ITERATIONS; ++iteration) {
      float max_value = -65504.0f, sum = 0;  // fmaxf ignores NaN, but the mean propagates it
#pragma unroll
      for (int v = 0; v < VECTORS; ++v) {
        const FloatVector<8> values = convert_to_float(vectors[iteration][v]);
#pragma unroll
        for (int i = 0; i < 8; ++i) max_value = fmaxf(max_value, values[i]), sum += values[i], sums[v][i] += values[i];
      }
      max_value = reduce_lanes_max<LANES>(max_value), sum = reduce_lanes_sum<LANES>(sum);
      const int pixel = first_pixel + iteration * GROUPS + group;
      if (lane == 0 && pixel < pixel_count) pooled[image_offset + pixel] = make_float2(max_value, sum / C);
    }
  }
#pragma unroll
  for (int i = 0; i < 8 * VECTORS; ++i) shared.sums[group][(i / 8 * LANES + lane) * 8 + i % 8] = sums[i / 8][i % 8];
  __syncthreads();
  for_each_item<C, HAM_THREADS>([&](int channel, int) {
    float total = 0;
#pragma unroll
    for (int i = 0; i < GROUPS; ++i) total += shared.sums[i][channel];
    shared.channel_sums[channel] = total;
  });
  __syncthreads();
  for_each_item<8 * HIDDEN_UNITS, HAM_THREADS>([&](unsigned item, int iteration) {
    float sum = 0;
#pragma unroll
    for (int k = 0; k < C / 64; ++k)
      sum += compute_dot_product(weights[iteration][k], shared.channel_sums + 64 * k + item % 8 * 8);
    sum = reduce_lanes_sum<8>(sum);
    if (item % 8 == 0) hidden[block_index * HIDDEN_UNITS + item / 8] = sum;
  });
}

// Each block gates ROWS x COLUMNS pixels. It issues its loads before their first use, so that their latencies overlap.
template <int C, int ROWS, int COLUMNS>
__global__ void __launch_bounds__(HAM_THREADS, get_ham_min_blocks_per_sm(C))
    ham_gate(const half* input, const half* spatial, const half* excite, const float* hidden, const float2* pooled,
             half* output, HAMSize size) {
  constexpr int PIXELS = ROWS * COLUMNS, HIDDEN_UNITS = C / HAM_REDUCTION, WARPS = HAM_THREADS / 32,
                FLOAT4_PER_SPLIT = HIDDEN_UNITS / 4;
  constexpr int HALO_COLUMNS = COLUMNS + 6, HALO_PIXELS = (ROWS + 6) * HALO_COLUMNS;
  static_assert(PIXELS % 4 == 0, "the spatial gate's shuffles require full warps");
  struct __align__(16) SharedStorage {
    float sums[WARPS][HIDDEN_UNITS];
    float hidden_units[HIDDEN_UNITS];
    float channel_gates[C];
    float pixel_gates[PIXELS];
    float2 pooled[ROWS + 6][HALO_COLUMNS + 1];
  };
  SharedStorage& shared = get_shared_memory<SharedStorage>();

  // Eight lanes process one pixel, and seven of them each apply one row of the 7x7 filter.
  const int filter_row = min(int(threadIdx.x % 8), 6);
  half taps[2][7];
#pragma unroll
  for (int i = 0; i < 14; ++i) taps[i / 7][i % 7] = spatial[i / 7 * 49 + filter_row * 7 + i % 7];
  Half8 weights[ceil_div(C, HAM_THREADS)][HIDDEN_UNITS / 8];
  for_each_item<C, HAM_THREADS>([&](int channel, int iteration) {
#pragma unroll
    for (int k = 0; k < HIDDEN_UNITS / 8; ++k)
      weights[iteration][k] = load_vector(excite + channel * HIDDEN_UNITS + 8 * k);
  });

  const unsigned tile_count_x = ceil_div(size.width, COLUMNS), tile_count_y = ceil_div(size.height, ROWS);
  const unsigned block_index = blockIdx.x;
  const int image = block_index / tile_count_x / tile_count_y, top = block_index / tile_count_x % tile_count_y * ROWS,
            left = block_index % tile_count_x * COLUMNS;
  // Returns -1 outside the image.
  const auto get_pixel_index = [&](int row, int column) {
    const unsigned y = top + row, x = left + column;
    return y < size.height && x < size.width ? int((image * size.height + y) * size.width + x) : -1;
  };
  Half8 vectors[ceil_div(PIXELS * C / 8, HAM_THREADS)] = {};
  for_each_vector<PIXELS, C, HAM_THREADS>([&](unsigned i, int channel, int iteration) {
    const int pixel = get_pixel_index(i / COLUMNS, i % COLUMNS);
    if (pixel >= 0) vectors[iteration] = load_vector(input + unsigned(pixel * C + channel));
  });
  float2 halo_values[ceil_div(HALO_PIXELS, HAM_THREADS)] = {};
  for_each_item<HALO_PIXELS, HAM_THREADS>([&](int i, int iteration) {
    const int pixel = get_pixel_index(i / HALO_COLUMNS - 3, i % HALO_COLUMNS - 3);
    if (pixel >= 0) halo_values[iteration] = pooled[pixel];
  });
  __syncthreads();  // without this, or with __restrict__, ptxas defers some of these loads to save registers

  // Reduce the splits' partial sums, four hidden units per thread.
  const float4* partial_sums = reinterpret_cast<const float4*>(hidden) + image * size.split_count * FLOAT4_PER_SPLIT;
  FloatVector<4> sums = {};
  for_each_item<HAM_MAX_SPLITS * FLOAT4_PER_SPLIT, HAM_THREADS>([&](int i, int) {
    const float4 partial_sum = i < size.split_count * FLOAT4_PER_SPLIT ? partial_sums[i] : make_float4(0, 0, 0, 0);
    sums[0] += partial_sum.x, sums[1] += partial_sum.y, sums[2] += partial_sum.z, sums[3] += partial_sum.w;
  });
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int lane_mask = FLOAT4_PER_SPLIT; lane_mask < 32; lane_mask *= 2)
      sums[i] += __shfl_xor_sync(~0u, sums[i], lane_mask);
    if (threadIdx.x % 32 < FLOAT4_PER_SPLIT)
      shared.sums[threadIdx.x / 32][threadIdx.x % FLOAT4_PER_SPLIT * 4 + i] = sums[i];
  }
  for_each_item<HALO_PIXELS, HAM_THREADS>(
      [&](int i, int iteration) { shared.pooled[i / HALO_COLUMNS][i % HALO_COLUMNS] = halo_values[iteration]; });
  __syncthreads();

  for_each_item<HIDDEN_UNITS, HAM_THREADS>([&](int unit, int) {
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) total += shared.sums[warp][unit];
    shared.hidden_units[unit] = total < 0 ? 0 : __fdividef(total, size.height * size.width);  // NaN-propagating ReLU
  });
  for_each_item<8 * PIXELS, HAM_THREADS>([&](unsigned item, int) {
    const float2* row = &shared.pooled[item / 8 / COLUMNS + filter_row][item / 8 % COLUMNS];
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 7; ++i) sum += row[i].x * __half2float(taps[0][i]) + row[i].y * __half2float(taps[1][i]);
    sum = reduce_lanes_sum<8>(item % 8 < 7 ? sum : 0);
    if (item % 8 == 0) shared.pixel_gates[item / 8] = apply_sigmoid(sum);
  });
  __syncthreads();

  for_each_item<C, HAM_THREADS>([&](int channel, int iteration) {
    float sum = 0;
#pragma unroll
    for (int k = 0; k < HIDDEN_UNITS / 8; ++k)
      sum += compute_dot_product(weights[iteration][k], shared.hidden_units + 8 * k);
    shared.channel_gates[channel] = apply_sigmoid(sum);
  });
  __syncthreads();

  for_each_vector<PIXELS, C, HAM_THREADS>([&](unsigned i, int channel, int iteration) {
    FloatVector<8> values = convert_to_float(vectors[iteration]);
#pragma unroll
    for (int k = 0; k < 8; ++k) values[k] *= shared.pixel_gates[i] * shared.channel_gates[channel + k];
    const int pixel = get_pixel_index(i / COLUMNS, i % COLUMNS);
    if (pixel >= 0) store_vector(output + unsigned(pixel * C + channel), convert_to_half(values));
  });
}

}  // namespace flawline
