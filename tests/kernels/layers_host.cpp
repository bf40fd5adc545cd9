// Exposes layers.h to ctypes.
#include <stdexcept>
#include <string>

#include "layers.h"

namespace {

std::string response;

template <typename Shape>
std::string describe_layer() {
  std::string text = std::string(flawline::NAMESPACE) + " " + flawline::VERSION + " " + Shape::NAME;
  for (const char* field : Shape::FIELDS) text += std::string(" ") + field;
  return text;
}

template <typename Shape>
std::string launch_layer(const Shape& shape, const flawline::Buffers& buffers) {
  try {
    shape.launch(buffers, nullptr);
  } catch (const std::exception& error) {
    return error.what();
  }
  std::string sizes = std::to_string(shape.workspace_bytes());
  for (const int64_t count : shape.weight_counts()) sizes += " " + std::to_string(count);
  return sizes;
}

}  // namespace

// Returns one line per layer: namespace, version, name and fields.
extern "C" const char* describe_layers() {
  return (response = describe_layer<flawline::ADConvShape>() + "\n" + describe_layer<flawline::HAMShape>()).c_str();
}

// `fields` contains a shape's members. Returns the workspace size in bytes and each weight's element count, or the
// error message.
extern "C" const char* launch_layer(const int64_t* fields, int field_count, const void* const* inputs, void* output,
                                    void* workspace) {
  const flawline::Buffers buffers = {inputs, output, workspace};
  response = field_count == 4
                 ? launch_layer(flawline::HAMShape{fields[0], fields[1], fields[2], fields[3]}, buffers)
                 : launch_layer(flawline::ADConvShape{fields[0], fields[1], fields[2], fields[3], fields[4], fields[5]},
                                buffers);
  return response.c_str();
}
