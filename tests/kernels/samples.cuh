// Kernels that test the emulator: a correct one, and one that injects each bug that the emulator must detect.
#include <mma.h>

#include "hardware.cuh"

struct Scaling {
  long long count;
  float factor;
};

__global__ void compute_scaled_sum(const float* values, Scaling scaling, float* total) {
  __shared__ float warp_sums[2];
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = i < scaling.count ? values[i] : 0;
  for (int lane_mask = 16; lane_mask; lane_mask /= 2) sum += __shfl_xor_sync(~0u, sum, lane_mask);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(total, scaling.factor * (warp_sums[0] + warp_sums[1]));
}

enum Bug { NONE, OVERRUN, SHARED_OVERRUN, MISALIGNED, HALF_WARP, TWO_BARRIERS, MATRIX_ADDRESS, NO_BARRIER, NO_WAIT };

// Reverses 64 float4 through shared memory.
template <int UNUSED = 0>
__global__ void reverse_values(float4* values, int bug) {
  using namespace nvcuda;
  __shared__ float table[64];
  auto& staged = get_shared_memory<float4[64]>();
  const int i = threadIdx.x;
  table[i] = 0;
  if (bug == OVERRUN) values[i + 1].x = 0;
  if (bug == SHARED_OVERRUN) static_cast<volatile float*>(table)[i + 1] = 0;
  if (bug == MISALIGNED) values[0] = *reinterpret_cast<float4*>(&values->y);
  if (bug == HALF_WARP && i % 2) __shfl_xor_sync(~0u, i, 1);
  if (bug == TWO_BARRIERS && i < 32) __syncthreads();
  if (bug == MATRIX_ADDRESS) {
    wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> a;
    wmma::load_matrix_sync(a, reinterpret_cast<half*>(values + 1), 16);
  }
  copy_async(staged + i, values + i);
  commit_copies();
  if (bug != NO_WAIT) wait_for_copies<0>();
  if (bug != NO_BARRIER) __syncthreads();
  values[i] = staged[63 - i];
}
