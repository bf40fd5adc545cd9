// CUDA C++ on the CPU. Included before the kernel's source, which is compiled unchanged.
#pragma once

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // blocks run one at a time

#define EMULATOR_VECTORS(name, T)                                    \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                 \
  struct name##3 { T x, y, z; };                                     \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };           \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }         \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(uint, unsigned)
EMULATOR_VECTORS(ushort, unsigned short)
EMULATOR_VECTORS(uchar, unsigned char)

using size_t = decltype(sizeof 0);
extern uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

// Defined in runtime.cpp.
namespace emulator {

enum FragmentType { MATRIX_A, MATRIX_B, HALF_ACCUMULATOR, FLOAT_ACCUMULATOR };

int sync_block(int line, bool predicate);  // returns the number of true predicates
const unsigned long long* exchange_lane_values(unsigned mask, unsigned long long value);  // returns all 32 values
int get_lane_index();
void* get_shared_memory(size_t bytes);
void copy_async(void* shared_address, const void* global_address, bool is_valid);
void commit_copies();
void wait_for_copies(int pending);
void load_fragment(FragmentType type, void* elements, const void* memory, unsigned pitch, bool is_column_major);
void store_fragment(FragmentType type, const void* elements, void* memory, unsigned pitch, bool is_column_major);
void multiply_fragments(FragmentType type, void* d, const void* a, const void* b, const void* c);

template <typename T>
T shuffle_value(unsigned mask, T value, int source_lane) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  __builtin_memcpy(
      &value, exchange_lane_values(mask, bits) + (source_lane < 0 || source_lane > 31 ? get_lane_index() : source_lane),
      sizeof value);
  return value;
}

// Read the next kernel parameter from an unpadded buffer.
template <typename T>
T read_parameter(const char*& buffer) {
  T value;
  __builtin_memcpy(&value, buffer, sizeof value);
  buffer += sizeof value;
  return value;
}

template <typename... Parameters>
struct KernelCall {
  KernelCall(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
};

template <typename... Parameters>
void call_kernel(void (*kernel)(Parameters...), const char* buffer) {
  KernelCall<Parameters...>{kernel, read_parameter<Parameters>(buffer)...};  // braces fix the order of evaluation
}

template <typename... Parameters>
const int* get_parameter_sizes(void (*)(Parameters...)) {
  static const int sizes[] = {sizeof(Parameters)..., 0};
  return sizes;
}

}  // namespace emulator

#define EMULATOR_EXPORT(...)                                                                     \
  extern "C" void run_thread(const char* buffer) { emulator::call_kernel(__VA_ARGS__, buffer); } \
  extern "C" const int* get_parameter_sizes() { return emulator::get_parameter_sizes(__VA_ARGS__); }

// Barriers and warps

inline void __syncthreads(int line = __builtin_LINE()) { emulator::sync_block(line, false); }
inline int __syncthreads_count(int predicate, int line = __builtin_LINE()) {
  return emulator::sync_block(line, predicate);
}
inline int __syncthreads_or(int predicate, int line = __builtin_LINE()) {
  return emulator::sync_block(line, predicate) > 0;
}
inline void __syncwarp(unsigned mask = ~0u) { emulator::exchange_lane_values(mask, 0); }
inline void __threadfence() {}
inline void __threadfence_system() {}

template <typename T>
T __shfl_sync(unsigned mask, T value, int source_lane) {
  return emulator::shuffle_value(mask, value, source_lane & 31);
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return emulator::shuffle_value(mask, value, emulator::get_lane_index() ^ lane_mask);
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, int delta) {
  return emulator::shuffle_value(mask, value, emulator::get_lane_index() + delta);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, int delta) {
  return emulator::shuffle_value(mask, value, emulator::get_lane_index() - delta);
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  const unsigned long long* predicates = emulator::exchange_lane_values(mask, predicate != 0);
  unsigned ballot = 0;
  for (int lane = 0; lane < warpSize; ++lane) ballot |= unsigned(predicates[lane]) << lane;
  return ballot;
}
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }

// Memory. Fibers yield only at barriers and warp operations, so plain updates are atomic.

template <typename T>
T __ldg(const T* address) {
  return *address;
}
template <typename T>
T __ldcg(const T* address) {
  return *address;
}

#define EMULATOR_ATOMIC(name, result)       \
  template <typename T>                     \
  T name(T* address, decltype(T()) value) { \
    const T old_value = *address;           \
    *address = result;                      \
    return old_value;                       \
  }
EMULATOR_ATOMIC(atomicAdd, old_value + value)
EMULATOR_ATOMIC(atomicMax, old_value > value ? old_value : value)
EMULATOR_ATOMIC(atomicMin, old_value < value ? old_value : value)
EMULATOR_ATOMIC(atomicOr, old_value | value)
EMULATOR_ATOMIC(atomicExch, value)

// Arithmetic

extern "C" {
float expf(float), logf(float), sqrtf(float), fabsf(float), floorf(float), ceilf(float), rintf(float), roundf(float);
float fmaxf(float, float), fminf(float, float), fmaf(float, float, float);
double floor(double), rint(double);
}
template <typename T>
T min(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
T max(T a, T b) {
  return a < b ? b : a;
}
inline bool isfinite(float x) { return __builtin_isfinite(x); }
inline bool isnan(float x) { return __builtin_isnan(x); }
inline float __expf(float x) { return expf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline int __float2int_rn(float x) { return int(rintf(x)); }
inline int __float2int_rd(float x) { return int(floorf(x)); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

// Replacements for cuda/hardware.cuh

#define FLAWLINE_HARDWARE_CUH
namespace emulator::hardware {

template <typename Layout>
Layout& get_shared_memory() {
  static_assert(sizeof(Layout) <= 48 * 1024, "static shared memory is limited to 48 KiB per block");
  return *static_cast<Layout*>(emulator::get_shared_memory(sizeof(Layout)));
}
inline void copy_async(void* destination, const void* source, bool is_valid = true) {
  emulator::copy_async(destination, source, is_valid);
}
inline void commit_copies() { emulator::commit_copies(); }
template <int PENDING>
void wait_for_copies() {
  emulator::wait_for_copies(PENDING);
}
inline float approximate_exp2(float x) { return __builtin_exp2f(x); }
inline float approximate_reciprocal(float x) { return 1 / x; }

}  // namespace emulator::hardware
using namespace emulator::hardware;

#include <cuda_fp16.h>
#include <mma.h>
