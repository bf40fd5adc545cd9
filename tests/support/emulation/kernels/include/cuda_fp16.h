// Replaces CUDA's header. The host compiler's 16-bit floating-point type does the rounding.
#pragma once

#ifdef __aarch64__
using EmulatedHalf = __fp16;
#else
using EmulatedHalf = _Float16;
#endif

struct __half {
  EmulatedHalf value;
  __half() = default;
  __half(float x) : value(x) {}
  operator float() const { return value; }
};
struct alignas(4) __half2 {
  __half x, y;
};
using half = __half;
using half2 = __half2;

inline float __half2float(__half x) { return x; }
inline __half __float2half(float x) { return x; }
inline __half __float2half_rn(float x) { return x; }
inline float2 __half22float2(__half2 pair) { return {pair.x, pair.y}; }
inline __half2 __floats2half2_rn(float x, float y) { return {x, y}; }
inline __half2 __float22half2_rn(float2 pair) { return {pair.x, pair.y}; }
inline __half2 __halves2half2(__half x, __half y) { return {x, y}; }
inline unsigned short __half_as_ushort(__half x) { return __builtin_bit_cast(unsigned short, x); }
inline __half __ushort_as_half(unsigned short bits) { return __builtin_bit_cast(__half, bits); }
