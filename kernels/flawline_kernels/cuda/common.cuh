// Vector types and thread mappings. Loads and stores are 16 bytes of FP16; arithmetic is FP32.
#pragma once

#include <cuda_fp16.h>

#include "hardware.cuh"

namespace flawline {

__host__ __device__ constexpr int ceil_div(int dividend, int divisor) { return (dividend + divisor - 1) / divisor; }

// COUNT consecutive channels of one pixel, aligned so that one instruction loads or stores them.
template <int COUNT>
struct __align__(2 * COUNT) HalfVector {
  unsigned pairs[COUNT / 2];
};
using Half8 = HalfVector<8>;

template <int COUNT>
struct FloatVector {
  float values[COUNT];
  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
};

template <int COUNT = 8>
__device__ __forceinline__ HalfVector<COUNT> load_vector(const half* source) {
  return *reinterpret_cast<const HalfVector<COUNT>*>(source);
}

template <int COUNT>
__device__ __forceinline__ void store_vector(half* destination, HalfVector<COUNT> halves) {
  *reinterpret_cast<HalfVector<COUNT>*>(destination) = halves;
}

template <int COUNT>
__device__ __forceinline__ FloatVector<COUNT> convert_to_float(HalfVector<COUNT> halves) {
  FloatVector<COUNT> floats;
#pragma unroll
  for (int i = 0; i < COUNT / 2; ++i) {
    const float2 pair = __half22float2(reinterpret_cast<const half2&>(halves.pairs[i]));
    floats[2 * i] = pair.x, floats[2 * i + 1] = pair.y;
  }
  return floats;
}

template <int COUNT>
__device__ __forceinline__ HalfVector<COUNT> convert_to_half(const FloatVector<COUNT>& floats) {
  HalfVector<COUNT> halves;
#pragma unroll
  for (int i = 0; i < COUNT / 2; ++i)
    reinterpret_cast<half2&>(halves.pairs[i]) = __floats2half2_rn(floats[2 * i], floats[2 * i + 1]);
  return halves;
}

template <int COUNT>
__device__ __forceinline__ void multiply_accumulate(FloatVector<COUNT>& sums, const FloatVector<COUNT>& a,
                                                    const FloatVector<COUNT>& b) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) sums[i] += a[i] * b[i];
}

__device__ __forceinline__ float apply_sigmoid(float x) {
  return approximate_reciprocal(1.0f + approximate_exp2(-1.442695041f * x));
}

// Distribute COUNT items over a block's threads. Calls `function(index, iteration)`; `iteration` counts per thread.
template <int COUNT, int THREADS, typename Function>
__device__ __forceinline__ void for_each_item(Function function) {
#pragma unroll
  for (int iteration = 0; iteration < ceil_div(COUNT, THREADS); ++iteration) {
    const unsigned index = threadIdx.x % THREADS + iteration * THREADS;
    if (COUNT % THREADS == 0 || index < COUNT) function(index, iteration);
  }
}

// A shared memory transaction is 128 bytes. Where it spans several short rows, each padded by one vector, this
// permutation of each group of eight rows avoids bank conflicts.
template <int COLUMNS>
__device__ __forceinline__ unsigned swizzle_row(unsigned row) {
  constexpr int ROWS_PER_TRANSACTION = COLUMNS < 64 ? 64 / COLUMNS : 1;
  return ROWS_PER_TRANSACTION == 1
             ? row
             : row / 8 * 8 + row % ROWS_PER_TRANSACTION * (8 / ROWS_PER_TRANSACTION) + row % 8 / ROWS_PER_TRANSACTION;
}

// Distribute a matrix's Half8 vectors over a block's threads. Calls `function(row, column, iteration)`.
template <int ROWS, int COLUMNS, int THREADS, typename Function>
__device__ __forceinline__ void for_each_vector(Function function) {
  constexpr int VECTORS_PER_ROW = COLUMNS / 8, ROWS_PER_ITERATION = THREADS / VECTORS_PER_ROW;
  static_assert(THREADS % VECTORS_PER_ROW == 0, "a thread's column must be the same in every iteration");
  const int column = threadIdx.x % VECTORS_PER_ROW * 8,
            first_row = swizzle_row<COLUMNS>(threadIdx.x % THREADS / VECTORS_PER_ROW);
#pragma unroll
  for (int iteration = 0; iteration < ceil_div(ROWS, ROWS_PER_ITERATION); ++iteration)
    if ((iteration + 1) * ROWS_PER_ITERATION <= ROWS || first_row + iteration * ROWS_PER_ITERATION < ROWS)
      function(first_row + iteration * ROWS_PER_ITERATION, column, iteration);
}

}  // namespace flawline
