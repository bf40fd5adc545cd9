// Reads one pixel in any camera format, bit-identical to the host decoder in flawline/imaging/pixel_formats.py.
#pragma once

namespace flawline {

enum PixelEncoding { kMono, kColor, kBayer, kMono12p, kMono12Packed };

// Strides are in bytes and may be negative. Color samples are in blue, green, red order from `data`.
struct FrameDescriptor {
  const unsigned char* data;
  long long row_stride, column_stride, channel_stride;
  int width, height;
  int encoding;
  int is_16_bit;
  int red_x, red_y;  // position of the red sample in each 2x2 Bayer cell
};

struct Pixel {
  int red, green, blue;
};

__device__ __forceinline__ int read_sample(const FrameDescriptor& frame, const unsigned char* address) {
  // Byte by byte, since an odd pitch leaves 16-bit samples unaligned.
  return frame.is_16_bit ? address[0] | address[1] << 8 : address[0];
}

__device__ __forceinline__ const unsigned char* get_pixel_address(const FrameDescriptor& frame, int x, int y) {
  return frame.data + y * frame.row_stride + x * frame.column_stride;
}

__device__ __forceinline__ Pixel demosaic_pixel(const FrameDescriptor& frame, int x, int y) {
  x = min(max(x, 1), frame.width - 2);
  y = min(max(y, 1), frame.height - 2);
  const unsigned char* address = get_pixel_address(frame, x, y);
  const long long row_stride = frame.row_stride, column_stride = frame.column_stride;
  const int center = read_sample(frame, address);
  const int horizontal_sum = read_sample(frame, address - column_stride) + read_sample(frame, address + column_stride);
  const int vertical_sum = read_sample(frame, address - row_stride) + read_sample(frame, address + row_stride);
  const bool is_red_row = (y & 1) == frame.red_y, is_red_column = (x & 1) == frame.red_x;
  if (is_red_row != is_red_column) {
    const int horizontal_mean = (horizontal_sum + 1) >> 1, vertical_mean = (vertical_sum + 1) >> 1;
    return is_red_row ? Pixel{horizontal_mean, center, vertical_mean} : Pixel{vertical_mean, center, horizontal_mean};
  }
  const int diagonal_sum = read_sample(frame, address - row_stride - column_stride) +
                           read_sample(frame, address - row_stride + column_stride) +
                           read_sample(frame, address + row_stride - column_stride) +
                           read_sample(frame, address + row_stride + column_stride);
  const int green = (horizontal_sum + vertical_sum + 2) >> 2, diagonal_mean = (diagonal_sum + 2) >> 2;
  return is_red_row ? Pixel{center, green, diagonal_mean} : Pixel{diagonal_mean, green, center};
}

__device__ __forceinline__ int unpack_12_bit(const FrameDescriptor& frame, int x, int y) {
  const unsigned char* pair = frame.data + y * frame.row_stride + (x >> 1) * 3ll;
  if (x & 1) return pair[2] << 4 | pair[1] >> 4;
  return frame.encoding == kMono12p ? pair[0] | (pair[1] & 15) << 8 : pair[0] << 4 | (pair[1] & 15);
}

// E == kMono12p handles both 12-bit packings.
template <PixelEncoding E>
__device__ __forceinline__ Pixel read_pixel(const FrameDescriptor& frame, int x, int y) {
  if (E == kBayer) return demosaic_pixel(frame, x, y);
  if (E == kColor) {
    const unsigned char* blue = get_pixel_address(frame, x, y);
    const long long channel_stride = frame.channel_stride;
    return {read_sample(frame, blue + 2 * channel_stride), read_sample(frame, blue + channel_stride),
            read_sample(frame, blue)};
  }
  const int value = E == kMono ? read_sample(frame, get_pixel_address(frame, x, y)) : unpack_12_bit(frame, x, y);
  return {value, value, value};
}

// 0.299 R + 0.587 G + 0.114 B, in OpenCV's fixed-point arithmetic.
template <PixelEncoding E>
__device__ __forceinline__ int read_gray(const FrameDescriptor& frame, int x, int y) {
  const Pixel pixel = read_pixel<E>(frame, x, y);
  if (E != kColor && E != kBayer) return pixel.green;
  return (pixel.red * 9798u + pixel.green * 19235u + pixel.blue * 3735u + 16384u) >> 15;
}

}  // namespace flawline
