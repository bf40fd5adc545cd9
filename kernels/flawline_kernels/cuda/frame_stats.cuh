// The reductions for flawline/imaging/frame_stats.py. They are integers, so independent of grid size and block order.
#pragma once

#include "pixels.cuh"
#include "result_buffer.cuh"

namespace flawline {

constexpr int kCellSize = 8, kNoiseLag = 2;
constexpr int kTileColumns = 32, kTileRows = 16;  // cells in shared memory; adjacent tiles overlap by two

__device__ __forceinline__ int compute_abs_difference(int a, int b) { return max(a - b, b - a); }

// Rounds half to even.
template <PixelEncoding E>
__device__ __forceinline__ int compute_cell_mean(const FrameDescriptor& frame, int column, int row) {
  int pixel_sum = 0;
  for (int y = 0; y < kCellSize; ++y)
    for (int x = 0; x < kCellSize; ++x) pixel_sum += read_gray<E>(frame, column * kCellSize + x, row * kCellSize + y);
  return __float2int_rn(pixel_sum * (1.0f / (kCellSize * kCellSize)));
}

template <PixelEncoding E>
__device__ unsigned compute_max_second_difference(const FrameDescriptor& frame, int* cell_means) {
  const int columns = frame.width / kCellSize, rows = frame.height / kCellSize;
  const int tile_count_x = (columns - 3) / (kTileColumns - 2) + 1, tile_count_y = (rows - 3) / (kTileRows - 2) + 1;
  int max_difference = 0;
  for (int index = blockIdx.x; index < tile_count_x * tile_count_y; index += gridDim.x) {
    const int left = index % tile_count_x * (kTileColumns - 2), top = index / tile_count_x * (kTileRows - 2);
    const int width = min(kTileColumns, columns - left), height = min(kTileRows, rows - top);
    for (int cell = threadIdx.x; cell < kTileColumns * height; cell += blockDim.x) {
      const int x = cell % kTileColumns, y = cell / kTileColumns;
      if (x < width) cell_means[cell] = compute_cell_mean<E>(frame, left + x, top + y);
    }
    __syncthreads();
    for (int cell = threadIdx.x; cell < kTileColumns * height; cell += blockDim.x) {
      const int x = cell % kTileColumns, y = cell / kTileColumns;
      if (x >= width) continue;
      const int doubled_center = 2 * cell_means[cell];
      if (x > 0 && x < width - 1)
        max_difference =
            max(max_difference, compute_abs_difference(cell_means[cell - 1] + cell_means[cell + 1], doubled_center));
      if (y > 0 && y < height - 1)
        max_difference = max(
            max_difference,
            compute_abs_difference(cell_means[cell - kTileColumns] + cell_means[cell + kTileColumns], doubled_center));
    }
    __syncthreads();
  }
  return max_difference;
}

template <PixelEncoding E>
__device__ FrameSums sum_sampled_rows(const FrameDescriptor& frame, int row_step) {
  FrameSums sums = {};
  const int sample_count = ((frame.height - 1) / row_step + 1) * frame.width;
  for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < sample_count; index += gridDim.x * blockDim.x) {
    const int x = index % frame.width, y = index / frame.width * row_step;
    const unsigned value = read_gray<E>(frame, x, y);
    sums.pixel_sum += value;
    sums.squared_sum += value * value;
    sums.peak = max(sums.peak, value);
    if (x >= kNoiseLag) sums.roughness_sum += compute_abs_difference(value, read_gray<E>(frame, x - kNoiseLag, y));
  }
  return sums;
}

__device__ __forceinline__ void merge_sums_atomically(FrameSums* destination, const FrameSums& partial) {
  if (partial.pixel_sum) atomicAdd(&destination->pixel_sum, partial.pixel_sum);
  if (partial.squared_sum) atomicAdd(&destination->squared_sum, partial.squared_sum);
  if (partial.roughness_sum) atomicAdd(&destination->roughness_sum, partial.roughness_sum);
  if (partial.peak) atomicMax(&destination->peak, partial.peak);
  if (partial.max_second_difference) atomicMax(&destination->max_second_difference, partial.max_second_difference);
}

// Add every thread's `sums` to `frame_sums`. All threads of the block must call this. `block_sums` is in shared memory.
__device__ __forceinline__ void reduce_frame_sums(FrameSums sums, FrameSums* block_sums, FrameSums* frame_sums) {
  if (threadIdx.x == 0) *block_sums = {};
  for (int lane_mask = 16; lane_mask > 0; lane_mask >>= 1) {
    sums.pixel_sum += __shfl_xor_sync(~0u, sums.pixel_sum, lane_mask);
    sums.squared_sum += __shfl_xor_sync(~0u, sums.squared_sum, lane_mask);
    sums.roughness_sum += __shfl_xor_sync(~0u, sums.roughness_sum, lane_mask);
    sums.peak = max(sums.peak, __shfl_xor_sync(~0u, sums.peak, lane_mask));
    sums.max_second_difference =
        max(sums.max_second_difference, __shfl_xor_sync(~0u, sums.max_second_difference, lane_mask));
  }
  __syncthreads();
  if (threadIdx.x % 32 == 0) merge_sums_atomically(block_sums, sums);
  __syncthreads();
  if (threadIdx.x == 0) merge_sums_atomically(frame_sums, *block_sums);
}

}  // namespace flawline
