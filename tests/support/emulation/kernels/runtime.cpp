// Runs a grid one block at a time, with one fiber per thread.
//
// The schedule is the worst case that CUDA permits, so that a missing barrier produces a wrong result: a warp runs
// until it blocks before the next one starts, odd blocks run their threads in reverse order, shared memory is
// initialized to NaN, and the destination of an asynchronous copy is NaN from its issue until its wait.
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "emulator.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

// The sanitizer still checks each memcpy, through which these functions access a kernel's memory.
#define NO_SANITIZE __attribute__((no_sanitize("address", "undefined")))

namespace emulator {
namespace {

constexpr int MAX_THREADS = 1024, MAX_COPIES = 128, STACK_BYTES = 128 * 1024;

struct AsyncCopy {
  void* destination;
  char bytes[16];
  int group;
};

// One lane's arguments for a warp-wide operation.
struct WarpRequest {
  void (*operation)(struct Thread* warp);
  FragmentType type;
  const void* memory;
  unsigned pitch;
  bool is_column_major;
  const void *d, *a, *b, *c;
  unsigned long long value;
};

enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE };

struct Thread {
  void* context[5];
  State state;
  uint3 index;
  int line, group, copy_count;
  bool predicate;
  WarpRequest request;
};

Thread threads[MAX_THREADS];
AsyncCopy copies[MAX_THREADS][MAX_COPIES];
unsigned long long lane_values[MAX_THREADS];
Thread* current_thread;
void* scheduler_context[5];
char* stacks;
char* shared_memory;
size_t shared_bytes;
int predicate_count;
char error_message[256];
void (*kernel)(const char*);
const char* parameters;

// swapcontext makes a system call, so ucontext only starts fibers. setjmp and longjmp switch between them.
NO_SANITIZE __attribute__((noipa)) void resume_fiber(void** context) { __builtin_longjmp(context, 1); }

NO_SANITIZE __attribute__((noipa)) void switch_fiber(void** source, void** destination) {
  if (!__builtin_setjmp(source)) resume_fiber(destination);
}

NO_SANITIZE __attribute__((noipa)) void start_fiber(ucontext_t* fiber) {
  if (!__builtin_setjmp(scheduler_context)) setcontext(fiber);
}

NO_SANITIZE void yield_to_scheduler(State state) {
  current_thread->state = state;
  switch_fiber(current_thread->context, scheduler_context);
}

void record_error(const char* reason) {
  if (!*error_message)
    snprintf(error_message, sizeof error_message, "%s, in block %u,%u,%u", reason, blockIdx.x, blockIdx.y, blockIdx.z);
}

void run_fiber() {
  for (;;) {
    yield_to_scheduler(DONE);
    kernel(parameters);
  }
}

bool is_in_shared_memory(const void* address, size_t bytes) {
  return address >= shared_memory && static_cast<const char*>(address) + bytes <= shared_memory + shared_bytes;
}

// Return the offset of a lane's eight elements in the row-major matrix.
NO_SANITIZE int get_element_offset(FragmentType type, int lane) { return (lane * (5 + 2 * type) + 3 * type) % 32 * 8; }

template <typename T>
NO_SANITIZE void transpose_matrix(T* matrix) {
  for (int row = 0; row < 16; ++row)
    for (int column = 0; column < row; ++column) {
      const T temporary = matrix[16 * row + column];
      matrix[16 * row + column] = matrix[16 * column + row];
      matrix[16 * column + row] = temporary;
    }
}

template <typename T>
struct LaneElements {
  T values[8];
};

template <typename T>
NO_SANITIZE void gather_matrix(T* matrix, Thread* warp, FragmentType type, const void* WarpRequest::* elements) {
  for (int lane = 0; lane < 32; ++lane)
    *(LaneElements<T>*)(matrix + get_element_offset(type, lane)) =
        *(const LaneElements<T>*)(warp[lane].request.*elements);
}

template <typename T>
NO_SANITIZE void scatter_matrix(const T* matrix, Thread* warp, FragmentType type) {
  for (int lane = 0; lane < 32; ++lane)
    *(LaneElements<T>*)warp[lane].request.d = *(const LaneElements<T>*)(matrix + get_element_offset(type, lane));
}

NO_SANITIZE bool check_matrix(Thread* warp, size_t element_bytes) {
  const WarpRequest& first_request = warp->request;
  for (int lane = 0; lane < 32; ++lane)
    if (warp[lane].request.memory != first_request.memory || warp[lane].request.pitch != first_request.pitch)
      record_error("the lanes of a warp passed different matrix addresses or pitches");
  if (size_t(first_request.memory) % 32 || first_request.pitch * element_bytes % 16)
    record_error("a matrix address must be aligned to 32 bytes, and its pitch to 16 bytes");
  return !*error_message;
}

__attribute__((noipa)) void copy_sanitized(void* destination, const void* source, size_t bytes) {
  memcpy(destination, source, bytes);
}

NO_SANITIZE void load_matrix(Thread* warp) {
  if (!check_matrix(warp, 2)) return;
  const WarpRequest& request = warp->request;
  short matrix[256];
  for (int row = 0; row < 16; ++row)
    copy_sanitized(matrix + 16 * row, (short*)request.memory + row * request.pitch, 32);
  if (request.is_column_major) transpose_matrix(matrix);
  scatter_matrix(matrix, warp, request.type);
}

template <typename T>
NO_SANITIZE void store_matrix(Thread* warp) {
  if (!check_matrix(warp, sizeof(T))) return;
  const WarpRequest& request = warp->request;
  T matrix[256];
  gather_matrix(matrix, warp, request.type, &WarpRequest::d);
  if (request.is_column_major) transpose_matrix(matrix);
  for (int row = 0; row < 16; ++row)
    copy_sanitized((T*)request.memory + row * request.pitch, matrix + 16 * row, 16 * sizeof(T));
}

template <typename T>
NO_SANITIZE void multiply_matrices(Thread* warp) {
  EmulatedHalf a[256], b[256];
  float b_float[256], sums[256];
  gather_matrix(a, warp, MATRIX_A, &WarpRequest::a);
  gather_matrix(b, warp, MATRIX_B, &WarpRequest::b);
  gather_matrix(sums, warp, FLOAT_ACCUMULATOR, &WarpRequest::c);
  for (int i = 0; i < 256; ++i) b_float[i] = b[i];
  for (int row = 0; row < 16; ++row)
    for (int k = 0; k < 16; ++k) {
      const float a_element = a[16 * row + k];
#pragma GCC unroll 1
      for (int column = 0; column < 16; ++column) sums[16 * row + column] += a_element * b_float[16 * k + column];
    }
  T result[256];
  for (int i = 0; i < 256; ++i) result[i] = sums[i];
  scatter_matrix(result, warp, warp->request.type);
}

NO_SANITIZE void publish_lane_values(Thread* warp) {
  for (int lane = 0; lane < 32; ++lane) lane_values[warp - threads + lane] = warp[lane].request.value;
}

// Run a warp until every lane has exited or reached a block barrier.
NO_SANITIZE void run_warp(Thread* warp, int lane_count, bool is_reversed) {
  while (!*error_message) {
    int waiting_count = 0;
    for (int step = 0; step < lane_count; ++step) {
      current_thread = warp + (is_reversed ? lane_count - 1 - step : step);
      if (current_thread->state == READY) {
        threadIdx = current_thread->index;
        switch_fiber(scheduler_context, current_thread->context);
      }
      waiting_count += current_thread->state == AT_WARP_BARRIER;
    }
    if (!waiting_count) return;
    if (waiting_count < 32) return record_error("a warp-wide operation was reached by only some lanes");
    for (int lane = 0; lane < 32; ++lane) {
      if (warp[lane].request.operation != warp->request.operation)
        return record_error("the lanes of a warp diverged to different warp-wide operations");
      warp[lane].state = READY;
    }
    warp->request.operation(warp);
  }
}

NO_SANITIZE void run_block(int thread_count, bool is_reversed) {
  if (shared_memory) memset(shared_memory, 0xFF, shared_bytes);
  for (int i = 0; i < thread_count; ++i) threads[i].state = READY, threads[i].group = threads[i].copy_count = 0;
  for (const int warp_count = (thread_count + 31) / 32; !*error_message;) {
    for (int step = 0; step < warp_count; ++step) {
      const int first_thread = 32 * (is_reversed ? warp_count - 1 - step : step);
      run_warp(threads + first_thread, min(32, thread_count - first_thread), is_reversed);
    }
    int line = predicate_count = 0;
    for (Thread* thread = threads; thread < threads + thread_count; ++thread) {
      if (thread->state != AT_BLOCK_BARRIER) continue;
      if (line && thread->line != line) record_error("a block's threads are at different barriers");
      line = thread->line, predicate_count += thread->predicate, thread->state = READY;
    }
    if (!line) return;
  }
}

}  // namespace

NO_SANITIZE int sync_block(int line, bool predicate) {
  current_thread->line = line, current_thread->predicate = predicate;
  yield_to_scheduler(AT_BLOCK_BARRIER);
  return predicate_count;
}

NO_SANITIZE int get_lane_index() { return (current_thread - threads) % 32; }

NO_SANITIZE const unsigned long long* exchange_lane_values(unsigned mask, unsigned long long value) {
  if (mask != ~0u) record_error("only the full lane mask 0xffffffff is emulated");
  current_thread->request.operation = publish_lane_values, current_thread->request.value = value;
  yield_to_scheduler(AT_WARP_BARRIER);
  return lane_values + (current_thread - threads) - get_lane_index();
}

void* get_shared_memory(size_t bytes) {
  if (!shared_memory && !posix_memalign((void**)&shared_memory, 128, shared_bytes = bytes))
    memset(shared_memory, 0xFF, bytes);
  return shared_memory;
}

void copy_async(void* destination, const void* source, bool is_valid) {
  if (size_t(destination) % 16 || size_t(source) % 16)
    return record_error("an asynchronous copy is not aligned to 16 bytes");
  if (!is_in_shared_memory(destination, 16))
    return record_error("an asynchronous copy's destination is not in shared memory");
  if (current_thread->copy_count == MAX_COPIES)
    return record_error("a thread has more than MAX_COPIES pending asynchronous copies");
  AsyncCopy& copy = copies[current_thread - threads][current_thread->copy_count++];
  copy = {destination, {}, current_thread->group};
  if (is_valid) memcpy(copy.bytes, source, 16);
  memset(destination, 0xFF, 16);
}

NO_SANITIZE void commit_copies() { ++current_thread->group; }

NO_SANITIZE void wait_for_copies(int pending) {
  AsyncCopy* thread_copies = copies[current_thread - threads];
  int pending_count = 0;
  for (int i = 0; i < current_thread->copy_count; ++i)
    if (thread_copies[i].group < current_thread->group - pending)
      memcpy(thread_copies[i].destination, thread_copies[i].bytes, 16);
    else
      thread_copies[pending_count++] = thread_copies[i];
  current_thread->copy_count = pending_count;
}

NO_SANITIZE void load_fragment(FragmentType type, void* elements, const void* memory, unsigned pitch,
                               bool is_column_major) {
  current_thread->request = {load_matrix, type, memory, pitch, is_column_major, elements};
  yield_to_scheduler(AT_WARP_BARRIER);
}

NO_SANITIZE void store_fragment(FragmentType type, const void* elements, void* memory, unsigned pitch,
                                bool is_column_major) {
  current_thread->request = {type == HALF_ACCUMULATOR ? store_matrix<short> : store_matrix<int>,
                             type,
                             memory,
                             pitch,
                             is_column_major,
                             elements};
  yield_to_scheduler(AT_WARP_BARRIER);
}

NO_SANITIZE void multiply_fragments(FragmentType type, void* d, const void* a, const void* b, const void* c) {
  current_thread->request = {type == HALF_ACCUMULATOR ? multiply_matrices<EmulatedHalf> : multiply_matrices<float>,
                             type,
                             nullptr,
                             0,
                             false,
                             d,
                             a,
                             b,
                             c};
  yield_to_scheduler(AT_WARP_BARRIER);
}

// `extents` contains gridDim, then blockDim. Returns the first error message, or null on success.
extern "C" const char* run_grid(void (*run_thread)(const char*), const char* buffer, const uint3* extents) {
  kernel = run_thread, parameters = buffer, gridDim = extents[0], blockDim = extents[1], *error_message = 0;
  const int thread_count = blockDim.x * blockDim.y * blockDim.z;
  if (!stacks)
    stacks =
        (char*)mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASAN_UNPOISON_MEMORY_REGION(stacks, thread_count * STACK_BYTES);  // a failed launch leaves poisoned frames
  ucontext_t fiber;
  getcontext(&fiber);
  for (unsigned i = 0; i < unsigned(thread_count); ++i) {
    current_thread = threads + i;
    current_thread->index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
    // Stagger the stack sizes; otherwise the top frames of all fibers would map to the same few cache sets.
    fiber.uc_stack = {stacks + i * STACK_BYTES, 0, STACK_BYTES - i % 64 * 320};
    makecontext(&fiber, run_fiber, 0);
    start_fiber(&fiber);
  }
  bool is_reversed = false;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x, is_reversed = !is_reversed)
        run_block(thread_count, is_reversed);
  free(shared_memory);
  shared_memory = nullptr, shared_bytes = 0;
  return *error_message ? error_message : nullptr;
}

}  // namespace emulator
