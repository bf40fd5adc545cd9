// Replaces CUDA's header, for host code that launches kernels. Launches are synchronous.
#pragma once

#include "emulator.h"

using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
using cudaError_t = const char*;  // the error message, or null on success

struct dim3 : uint3 {
  dim3(unsigned x = 1) : uint3{x, 1, 1} {}
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

extern "C" const char* run_grid(void (*run_thread)(const char*), const char* buffer, const uint3* extents);

inline const char* cudaGetErrorString(cudaError_t error) { return error; }

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  const auto thread_body = [&] { kernel(arguments...); };
  const uint3 extents[] = {config->gridDim, config->blockDim};
  return run_grid([](const char* closure) { (*reinterpret_cast<decltype(&thread_body)>(closure))(); },
                  reinterpret_cast<const char*>(&thread_body), extents);
}
