// ADConv and HAM for C++ callers, without TensorRT. contract.py defines the layouts; a test checks that the two agree.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace flawline {

inline constexpr const char* NAMESPACE = "flawline";
inline constexpr const char* VERSION = "1";

enum Format { HWC8, HWC };

// Return true if activations with this many channels are NCHW. All others are NHWC.
constexpr bool is_planar(int64_t channels) { return channels < 8; }

// Device pointers, aligned to 16 bytes. `inputs` points to the FP16 activations, then to the packed FP16 weights.
// `workspace` must have `workspace_bytes()` bytes.
struct Buffers {
  const void* const* inputs;
  void* output;
  void* workspace;
};

// `check` throws std::invalid_argument if no kernel supports the shape. `weight_counts` returns the element count of
// each packed weight. `launch` validates the shape and the buffers, then enqueues the kernels on `stream`, or throws
// std::runtime_error if CUDA fails; it never synchronizes or allocates.
struct ADConvShape {
  static constexpr const char* NAME = "ADConv";
  static constexpr std::array FIELDS = {"dilation", "format", "linear"};
  static constexpr int INPUTS = 5;

  int64_t batch, in_channels, height, width, out_channels, dilation;

  void check() const;
  std::array<int64_t, INPUTS - 1> weight_counts() const;
  size_t workspace_bytes() const;
  void launch(const Buffers& buffers, cudaStream_t stream) const;
};

struct HAMShape {
  static constexpr const char* NAME = "HAM";
  static constexpr std::array FIELDS = {"format"};
  static constexpr int INPUTS = 4;

  int64_t batch, channels, height, width;

  void check() const;
  std::array<int64_t, INPUTS - 1> weight_counts() const;
  size_t workspace_bytes() const;
  void launch(const Buffers& buffers, cudaStream_t stream) const;
};

}  // namespace flawline
