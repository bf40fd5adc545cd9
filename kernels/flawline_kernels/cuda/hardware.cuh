// Wrappers for shared memory and inline PTX. The emulator replaces this file.
#ifndef FLAWLINE_HARDWARE_CUH
#define FLAWLINE_HARDWARE_CUH

namespace flawline {

// Return the block's static shared memory, uninitialized.
template <typename Layout>
__device__ __forceinline__ Layout& get_shared_memory() {
  __shared__ Layout memory;
  return memory;
}

// Start a 16-byte copy from global to shared memory, or a zero fill unless `is_valid`. Synchronous on sm_75.
__device__ __forceinline__ void copy_async(void* shared_address, const void* global_address, bool is_valid = true) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = static_cast<unsigned>(__cvta_generic_to_shared(shared_address));
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(address),
               "l"(__cvta_generic_to_global(global_address)), "r"(is_valid ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(shared_address) =
      is_valid ? __ldg(static_cast<const uint4*>(global_address)) : make_uint4(0, 0, 0, 0);
#endif
}

// Commit this thread's outstanding copies as one group.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Wait until at most the newest PENDING of this thread's groups are incomplete.
template <int PENDING>
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// One instruction each. __expf and __fdividef add three more to handle subnormals, which underflow in FP16 anyway.
__device__ __forceinline__ float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float approximate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace flawline

#endif
