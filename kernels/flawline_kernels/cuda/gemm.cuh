// Block-level GEMM of pixels (M) by filters (N) on tensor cores. It does not depend on the layout of a wmma fragment.
#pragma once

#include <mma.h>

#include "common.cuh"

namespace flawline {

// A block computes PIXELS x CHANNELS outputs with WARPS_M x WARPS_N warps. Each step covers DEPTH of the K dimension,
// and shared memory buffers the operands of STAGES steps.
template <int PIXELS_, int CHANNELS_, int DEPTH_, int STAGES_, int WARPS_M_, int WARPS_N_>
struct Tile {
  static constexpr int PIXELS = PIXELS_, CHANNELS = CHANNELS_, DEPTH = DEPTH_, STAGES = STAGES_;
  static constexpr int WARPS_M = WARPS_M_, WARPS_N = WARPS_N_;
  static constexpr int THREADS = 32 * WARPS_M * WARPS_N;
  static constexpr int MIN_BLOCKS_PER_SM = 512 / THREADS;  // limits a thread to 128 registers
  static_assert(PIXELS % (16 * WARPS_M) == 0 && CHANNELS % (16 * WARPS_N) == 0 && DEPTH % 16 == 0);
};

// The pitch is an odd number of vectors, so the eight rows that a warp reads together are in different banks.
template <int ROWS, int COLUMNS>
struct __align__(32) SharedMatrix {
  static constexpr int PITCH = COLUMNS + 8;
  half values[ROWS * PITCH];

  __device__ __forceinline__ half* get_pointer(int row, int column) { return values + row * PITCH + column; }

  template <int THREADS>
  __device__ __forceinline__ void load_async(const half* source, int pitch) {
    for_each_vector<ROWS, COLUMNS, THREADS>(
        [&](int row, int column, int) { copy_async(get_pointer(row, column), source + row * pitch + column); });
  }
};

// 16 rows that each contain the bias. Multiplying by a matrix of 1/16 adds it, with no synchronous transposition.
template <int CHANNELS>
using BiasMatrix = SharedMatrix<16, CHANNELS>;

// One warp's FP32 accumulator fragments of a tile.
template <typename T>
class WarpAccumulator {
  static constexpr int FRAGMENTS_M = T::PIXELS / 16 / T::WARPS_M, FRAGMENTS_N = T::CHANNELS / 16 / T::WARPS_N;
  using FragmentA = nvcuda::wmma::fragment<nvcuda::wmma::matrix_a, 16, 16, 16, half, nvcuda::wmma::row_major>;
  using FragmentB = nvcuda::wmma::fragment<nvcuda::wmma::matrix_b, 16, 16, 16, half, nvcuda::wmma::col_major>;
  template <typename Element>
  using AccumulatorFragment = nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, Element>;

 public:
  using Result = SharedMatrix<T::PIXELS, T::CHANNELS>;

  __device__ __forceinline__ WarpAccumulator() {
    for_each_fragment([&](int i, int j) { nvcuda::wmma::fill_fragment(accumulators_[i][j], 0.0f); });
  }

  // Accumulate the product of `filters` and the DEPTH columns of `pixels` that start at `k_offset`.
  template <int PIXEL_DEPTH, int DEPTH>
  __device__ __forceinline__ void accumulate_product(SharedMatrix<T::PIXELS, PIXEL_DEPTH>& pixels,
                                                     SharedMatrix<T::CHANNELS, DEPTH>& filters, int k_offset = 0) {
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16) {
      FragmentA a[FRAGMENTS_M];
      FragmentB b[FRAGMENTS_N];
      for_each_fragment([&](int i, int j) {
        if (j == 0)
          nvcuda::wmma::load_matrix_sync(a[i], pixels.get_pointer(get_pixel_offset(i), k_offset + k), pixels.PITCH);
        if (i == 0) nvcuda::wmma::load_matrix_sync(b[j], filters.get_pointer(get_channel_offset(j), k), filters.PITCH);
        nvcuda::wmma::mma_sync(accumulators_[i][j], a[i], b[j], accumulators_[i][j]);
      });
    }
  }

  // Add `bias`, round to FP16 and store. An extra MMA with an FP16 output is the only conversion that wmma defines.
  __device__ __forceinline__ void store_result(Result& result, BiasMatrix<T::CHANNELS>* bias = nullptr) {
    FragmentA bias_scale;
    nvcuda::wmma::fragment<nvcuda::wmma::matrix_b, 16, 16, 16, half, nvcuda::wmma::row_major> b[FRAGMENTS_N];
    nvcuda::wmma::fill_fragment(bias_scale, __float2half(1.0f / 16));
    for_each_fragment([&](int i, int j) {
      if (i == 0 && bias)
        nvcuda::wmma::load_matrix_sync(b[j], bias->get_pointer(0, get_channel_offset(j)), bias->PITCH);
      if (i == 0 && !bias) nvcuda::wmma::fill_fragment(b[j], __float2half(0.0f));
      AccumulatorFragment<half> rounded;
      nvcuda::wmma::mma_sync(rounded, bias_scale, b[j], accumulators_[i][j]);
      nvcuda::wmma::store_matrix_sync(result.get_pointer(get_pixel_offset(i), get_channel_offset(j)), rounded,
                                      Result::PITCH, nvcuda::wmma::mem_row_major);
    });
  }

 private:
  static __device__ __forceinline__ unsigned get_warp_index() { return threadIdx.x / 32; }
  static __device__ __forceinline__ int get_pixel_offset(int i) {
    return 16 * (get_warp_index() / T::WARPS_N * FRAGMENTS_M + i);
  }
  static __device__ __forceinline__ int get_channel_offset(int j) {
    return 16 * (get_warp_index() % T::WARPS_N * FRAGMENTS_N + j);
  }

  template <typename Function>
  static __device__ __forceinline__ void for_each_fragment(Function function) {
#pragma unroll
    for (int i = 0; i < FRAGMENTS_M * FRAGMENTS_N; ++i) function(i / FRAGMENTS_N, i % FRAGMENTS_N);
  }

  AccumulatorFragment<float> accumulators_[FRAGMENTS_M][FRAGMENTS_N];
};

// Call `compute_stage(step, stage)` for each step, while `load_stage(step, stage)` prefetches later steps into the
// other stages. `run_prologue` overlaps the first copies. On return, all copies are complete and all stages are free.
template <int STEPS, int STAGES, typename LoadStage, typename Prologue, typename ComputeStage>
__device__ __forceinline__ void run_pipeline(LoadStage load_stage, Prologue run_prologue, ComputeStage compute_stage) {
  static_assert(STAGES > 1 || STEPS == 1);
  constexpr int PREFETCH_STEPS = STAGES > 1 ? STAGES - 1 : 1;
#pragma unroll
  for (int step = 0; step < PREFETCH_STEPS; ++step) {
    if (step < STEPS) load_stage(step, step);
    commit_copies();
  }
  run_prologue();
#pragma unroll(STEPS <= 9 ? STEPS : STAGES)
  for (int step = 0; step < STEPS; ++step) {
    wait_for_copies<PREFETCH_STEPS - 1>();
    __syncthreads();  // this step's copies are complete, and the previous step's stage is free
    if (step + PREFETCH_STEPS < STEPS) load_stage(step + PREFETCH_STEPS, (step + PREFETCH_STEPS) % STAGES);
    commit_copies();
    compute_stage(step, step % STAGES);
  }
  __syncthreads();
}

}  // namespace flawline
