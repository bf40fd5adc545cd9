// Replaces CUDA's header, for 16x16x16 fragments. Each fragment type has its own permutation of elements over lanes, so
// a kernel that depends on a fragment layout fails here.
#pragma once

#include <cuda_fp16.h>

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

template <typename Use, int M, int N, int K, typename T, typename Layout = void>
struct fragment {
  static_assert(M == 16 && N == 16 && K == 16);
  static constexpr int num_elements = 8;
  static constexpr emulator::FragmentType type = __is_same(Use, matrix_a)   ? emulator::MATRIX_A
                                                 : __is_same(Use, matrix_b) ? emulator::MATRIX_B
                                                 : sizeof(T) == 2           ? emulator::HALF_ACCUMULATOR
                                                                            : emulator::FLOAT_ACCUMULATOR;
  T x[num_elements];
};

template <typename Fragment, typename T>
void fill_fragment(Fragment& fragment, T value) {
  for (auto& element : fragment.x) element = value;
}

template <typename Use, typename Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, __half, Layout>& destination, const __half* source, unsigned pitch) {
  emulator::load_fragment(destination.type, destination.x, source, pitch, __is_same(Layout, col_major));
}

template <typename T>
void store_matrix_sync(T* destination, const fragment<accumulator, 16, 16, 16, T>& source, unsigned pitch,
                       layout_t layout) {
  emulator::store_fragment(source.type, source.x, destination, pitch, layout == mem_col_major);
}

template <typename T, typename LayoutA, typename LayoutB>
void mma_sync(fragment<accumulator, 16, 16, 16, T>& d, const fragment<matrix_a, 16, 16, 16, __half, LayoutA>& a,
              const fragment<matrix_b, 16, 16, 16, __half, LayoutB>& b,
              const fragment<accumulator, 16, 16, 16, float>& c) {
  emulator::multiply_fragments(d.type, d.x, a.x, b.x, c.x);
}

}  // namespace nvcuda::wmma
