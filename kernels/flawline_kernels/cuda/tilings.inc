// Tilings by channel count. Python and the C++ plugins launch the USE line; the sweep also benchmarks the TRY lines.
//
// Tile<pixels, channels, depth, stages, warps along M, warps along N>: see gemm.cuh
// ADConv<in channels, out channels, fused tile> or ADConv<in channels, out channels, dilated tile, separable tile>
// HAM<channels, ham_pool pixels per iteration, ham_gate tile rows, ham_gate tile columns>

USE(ADConv<1, 16, Tile<256, 16, 16, 1, 4, 1>>)
TRY(ADConv<1, 16, Tile<128, 16, 16, 1, 4, 1>>)
TRY(ADConv<1, 16, Tile<384, 16, 16, 1, 4, 1>>)

USE(ADConv<3, 16, Tile<256, 16, 32, 1, 4, 1>>)
TRY(ADConv<3, 16, Tile<128, 16, 32, 1, 4, 1>>)
TRY(ADConv<3, 16, Tile<384, 16, 32, 1, 4, 1>>)

USE(ADConv<1, 32, Tile<256, 32, 16, 1, 8, 1>>)
USE(ADConv<3, 32, Tile<256, 32, 32, 1, 8, 1>>)

USE(ADConv<16, 32, Tile<256, 32, 16, 3, 8, 1>>)
TRY(ADConv<16, 32, Tile<256, 32, 16, 3, 4, 1>>)
TRY(ADConv<16, 32, Tile<256, 32, 16, 2, 8, 1>>)
TRY(ADConv<16, 32, Tile<192, 32, 16, 4, 4, 1>>)
TRY(ADConv<16, 32, Tile<128, 32, 16, 4, 4, 1>>)

USE(ADConv<32, 64, Tile<128, 64, 16, 3, 4, 2>>)
TRY(ADConv<32, 64, Tile<128, 64, 32, 2, 4, 2>>)
TRY(ADConv<32, 64, Tile<192, 64, 16, 2, 4, 2>>)
TRY(ADConv<32, 64, Tile<128, 64, 32, 3, 4, 2>, Tile<64, 64, 64, 1, 4, 2>>)
TRY(ADConv<32, 64, Tile<64, 64, 32, 4, 2, 2>, Tile<64, 64, 64, 1, 4, 2>>)

USE(ADConv<64, 128, Tile<64, 64, 32, 4, 2, 2>, Tile<32, 128, 32, 3, 2, 4>>)
TRY(ADConv<64, 128, Tile<32, 64, 64, 3, 2, 2>, Tile<32, 128, 32, 3, 2, 4>>)
TRY(ADConv<64, 128, Tile<64, 128, 32, 3, 2, 4>, Tile<32, 128, 32, 3, 2, 4>>)
TRY(ADConv<64, 128, Tile<64, 64, 32, 4, 2, 2>, Tile<32, 64, 64, 3, 2, 4>>)
TRY(ADConv<64, 128, Tile<64, 64, 32, 4, 2, 2>, Tile<16, 128, 32, 3, 1, 4>>)

USE(ADConv<128, 256, Tile<32, 64, 64, 3, 2, 2>, Tile<32, 64, 64, 3, 2, 4>>)
TRY(ADConv<128, 256, Tile<64, 64, 32, 4, 2, 2>, Tile<32, 64, 64, 3, 2, 4>>)
TRY(ADConv<128, 256, Tile<64, 64, 64, 2, 2, 4>, Tile<32, 64, 64, 3, 2, 4>>)
TRY(ADConv<128, 256, Tile<32, 32, 64, 5, 2, 2>, Tile<32, 64, 64, 3, 2, 4>>)
TRY(ADConv<128, 256, Tile<32, 64, 64, 3, 2, 2>, Tile<16, 128, 32, 3, 1, 8>>)

USE(ADConv<256, 512, Tile<64, 64, 32, 4, 2, 2>, Tile<16, 128, 32, 2, 1, 8>>)

USE(HAM<64, 128, 8, 16>)
TRY(HAM<64, 64, 8, 8>)
TRY(HAM<64, 256, 16, 16>)

USE(HAM<128, 64, 8, 8>)
TRY(HAM<128, 32, 4, 8>)
TRY(HAM<128, 128, 8, 16>)

USE(HAM<256, 32, 4, 4>)
TRY(HAM<256, 16, 4, 4>)
TRY(HAM<256, 32, 4, 8>)

USE(HAM<512, 16, 4, 4>)
