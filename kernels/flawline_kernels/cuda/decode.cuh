// Decodes the head's outputs as flawline/tasks/detection/decode.py does, in FP32: candidate selection, then greedy NMS.
#pragma once

#include <cuda_fp16.h>

#include "result_buffer.cuh"

namespace flawline {

constexpr int kDecodeThreads = 256;
constexpr int kMaxCandidates = 4096;

// Orders candidates by logit, with ties going to the lower anchor index. Keys are unique and nonzero.
using SortKey = unsigned long long;

struct DecodeParams {
  const void* box_logits;    // (batch, anchors, 4 * bins)
  const void* class_logits;  // (batch, anchors, classes)
  const float* anchor_grid;  // (anchors, 3): center x, center y, stride
  const float* thresholds;   // (classes), as logits
  ImageState* image_states;  // (batch)
  SortKey* keys;             // (batch, anchors), appended in any order
  Detection* candidates;     // (batch, anchors), indexed by anchor
  int batch_size, anchor_count, class_count, bin_count, max_detections;
  float iou_threshold;
};

__device__ __forceinline__ bool is_finite(float value) { return (__float_as_uint(value) & 0x7f800000u) != 0x7f800000u; }

__device__ __forceinline__ SortKey make_sort_key(float logit, int anchor) {
  const unsigned bits = logit == 0.0f ? 0u : __float_as_uint(logit);  // -0 ties with 0
  return SortKey(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~unsigned(anchor);
}

__device__ __forceinline__ int get_anchor_index(SortKey key) { return ~unsigned(key); }

template <typename T>
__device__ float compute_expected_distance(const T* logits, int bin_count) {
  float max_logit = float(logits[0]);
  if (bin_count == 1) return max_logit;
  for (int bin = 1; bin < bin_count; ++bin) max_logit = fmaxf(max_logit, float(logits[bin]));
  float weight_sum = 0, weighted_bin_sum = 0;
  for (int bin = 0; bin < bin_count; ++bin) {
    const float weight = expf(float(logits[bin]) - max_logit);
    weight_sum += weight;
    weighted_bin_sum += weight * bin;
  }
  return weighted_bin_sum / weight_sum;
}

template <typename T>
__global__ void __launch_bounds__(kDecodeThreads) select_candidates(const DecodeParams params) {
  const int total_anchor_count = params.batch_size * params.anchor_count;
  for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < total_anchor_count; index += gridDim.x * blockDim.x) {
    const int anchor = index % params.anchor_count;
    ImageState& state = params.image_states[index / params.anchor_count];
    if (!state.result) continue;
    const T* logits = static_cast<const T*>(params.class_logits) + (long long)index * params.class_count;
    Detection detection = {{}, 0, -1};
    float best_logit = 0;
    bool all_finite = true;
    for (int class_id = 0; class_id < params.class_count; ++class_id) {
      const float logit = float(logits[class_id]);
      all_finite &= is_finite(logit);
      if (logit >= params.thresholds[class_id] && (detection.class_id < 0 || logit > best_logit)) {
        best_logit = logit;
        detection.class_id = class_id;
      }
    }
    if (all_finite && detection.class_id >= 0) {
      const T* box_logits = static_cast<const T*>(params.box_logits) + (long long)index * 4 * params.bin_count;
      const float* center = params.anchor_grid + 3 * anchor;
#pragma unroll
      for (int edge = 0; edge < 4; ++edge) {
        const float distance =
            compute_expected_distance(box_logits + edge * params.bin_count, params.bin_count) * center[2];
        detection.box[edge] = center[edge & 1] + (edge < 2 ? -distance : distance);
        all_finite &= is_finite(detection.box[edge]);
      }
      detection.score = 1 / (1 + expf(-best_logit));
      params.candidates[index] = detection;
      params.keys[index - anchor + atomicAdd(&state.candidate_count, 1u)] = make_sort_key(best_logit, anchor);
    }
    if (!all_finite) state.has_nonfinite = 1;
  }
}

// All threads of the block must call this, and all receive the result. `warp_results` is in shared memory.
template <typename Combine>
__device__ __forceinline__ SortKey reduce_block(SortKey value, SortKey* warp_results, Combine combine) {
  for (int lane_mask = 16; lane_mask > 0; lane_mask >>= 1)
    value = combine(value, __shfl_xor_sync(~0u, value, lane_mask));
  if (threadIdx.x % 32 == 0) warp_results[threadIdx.x / 32] = value;
  __syncthreads();
  value = warp_results[0];
  for (int warp = 1; warp < blockDim.x / 32; ++warp) value = combine(value, warp_results[warp]);
  __syncthreads();
  return value;
}

// Return the kMaxCandidates-th largest key, by a bitwise binary search.
__device__ inline SortKey find_cutoff_key(const SortKey* keys, int count, SortKey* warp_results) {
  SortKey cutoff_key = 0;
  for (int bit = 63; bit >= 0; --bit) {
    const SortKey probe_key = cutoff_key | SortKey(1) << bit;
    SortKey greater_equal_count = 0;
    for (int index = threadIdx.x; index < count; index += blockDim.x) greater_equal_count += keys[index] >= probe_key;
    if (reduce_block(greater_equal_count, warp_results, [](SortKey a, SortKey b) { return a + b; }) >= kMaxCandidates)
      cutoff_key = probe_key;
  }
  return cutoff_key;
}

__device__ __forceinline__ float compute_iou(const float* a, const float* b) {
  const float width = fmaxf(fminf(a[2], b[2]) - fmaxf(a[0], b[0]), 0.0f);
  const float height = fmaxf(fminf(a[3], b[3]) - fmaxf(a[1], b[1]), 0.0f);
  const float intersection = width * height, area_sum = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]);
  return intersection / fmaxf(area_sum - intersection, 1e-9f);
}

// One block per image. Each iteration keeps the best remaining candidate and suppresses those that overlap it, so no
// sort is needed.
__global__ void __launch_bounds__(kDecodeThreads) apply_nms(const DecodeParams params) {
  __shared__ SortKey remaining_keys[kMaxCandidates];
  __shared__ SortKey warp_results[kDecodeThreads / 32];
  __shared__ unsigned selected_count;
  for (int image = blockIdx.x; image < params.batch_size; image += gridDim.x) {
    const ImageState state = params.image_states[image];
    if (!state.result) continue;
    const SortKey* keys = params.keys + (long long)image * params.anchor_count;
    const Detection* candidates = params.candidates + (long long)image * params.anchor_count;
    const int candidate_count = state.candidate_count, capped_count = min(candidate_count, kMaxCandidates);
    if (threadIdx.x == 0) selected_count = 0;
    __syncthreads();
    const SortKey cutoff_key =
        candidate_count > capped_count ? find_cutoff_key(keys, candidate_count, warp_results) : 0;
    for (int index = threadIdx.x; index < candidate_count; index += blockDim.x)
      if (keys[index] >= cutoff_key) remaining_keys[atomicAdd(&selected_count, 1u)] = keys[index];
    __syncthreads();

    Detection* detections = reinterpret_cast<Detection*>(state.result + 1);
    Detection last_kept = {{}, 0, -1};
    SortKey best_key = 0;
    int detection_count = 0;
    while (true) {
      SortKey thread_max_key = 0;
      for (int index = threadIdx.x; index < capped_count; index += blockDim.x) {
        const SortKey key = remaining_keys[index];
        if (!key) continue;
        const Detection& candidate = candidates[get_anchor_index(key)];
        if (key == best_key || (candidate.class_id == last_kept.class_id &&
                                compute_iou(last_kept.box, candidate.box) > params.iou_threshold))
          remaining_keys[index] = 0;
        else if (key > thread_max_key)
          thread_max_key = key;
      }
      best_key = reduce_block(thread_max_key, warp_results, [](SortKey a, SortKey b) { return a > b ? a : b; });
      if (!best_key || detection_count == params.max_detections) break;
      last_kept = candidates[get_anchor_index(best_key)];
      if (threadIdx.x == 0) detections[detection_count] = last_kept;
      ++detection_count;
    }
    if (threadIdx.x == 0) {
      *state.result = {state.sums, state.sequence, detection_count, best_key || candidate_count > capped_count,
                       !state.has_nonfinite};
      params.image_states[image] = {};
    }
  }
}

}  // namespace flawline
