// Per-window state and results, from the preprocess kernel to the host. ops/result_buffer.py mirrors these layouts.
#pragma once

namespace flawline {

// Reductions over a frame's gray values, not normalized. flawline/imaging/frame_stats.py defines them.
struct FrameSums {
  unsigned long long pixel_sum, squared_sum, roughness_sum;
  unsigned peak, max_second_difference;  // the second difference is between cell means
};

struct Detection {
  float box[4];
  float score;
  int class_id;
};

// The start of a window's result buffer, in pinned host memory. `detection_count` Detection records follow it.
struct ResultHeader {
  FrameSums sums;
  int sequence, detection_count, overflow, is_finite;
};

// One per image of the batch, in device memory, and zeroed between passes. A CUDA graph's arguments are fixed, so the
// preprocess kernel, which runs outside the graph, stores the address of the result buffer here.
struct ImageState {
  FrameSums sums;
  ResultHeader* result;  // null for an unused index of the batch
  int sequence;
  unsigned candidate_count, has_nonfinite, padding;
};

static_assert(sizeof(Detection) == 24 && sizeof(ResultHeader) == 48 && sizeof(ImageState) == 56,
              "the sizes must match ops/result_buffer.py");

}  // namespace flawline
