#pragma once

#include <string>

#include <stb_image.h>
#include <stb_image_write.h>

#include "tessera/tessera.h"

namespace tessera::examples {

/// [3, rows, columns], as uint8.
inline Tensor read_picture(const std::string& path) {
  int columns = 0;
  int rows = 0;
  stbi_uc* pixels = stbi_load(path.c_str(), &columns, &rows, nullptr, 3);
  if (pixels == nullptr) throw Error(path + ": " + stbi_failure_reason() + "; give a PNG or JPEG");
  return Tensor::from_blob(pixels, {3, rows, columns}, {1, int64_t{3} * columns, 3}, DType::uint8,
                           Device::cpu, [pixels] { stbi_image_free(pixels); });
}

/// All ranks pass [3, rows, columns], from 0 to 1, and the first writes it as a PNG.
inline void write_picture(const std::string& path, const DTensor& rgb) {
  const DTensor bytes = (clamp(rgb.detach(), 0, 1) * 255).to(DType::uint8).permute({1, 2, 0});
  const Tensor pixels = bytes.full_tensor().local().to(Device::cpu).contiguous();
  if (rgb.mesh().world().rank() != 0) return;
  const auto size = [&](int dim) { return static_cast<int>(pixels.size(dim)); };
  if (stbi_write_png(path.c_str(), size(1), size(0), 3, pixels.bytes(), 0) == 0)
    throw Error(path + ": it cannot be written; give a path in a folder that exists");
}

}  // namespace tessera::examples
