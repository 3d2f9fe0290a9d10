#pragma once

#include <string>

#include "tessera/dtensor/dtensor.h"

namespace tessera {

/// Which ranks hold which parts of a tensor, as lines for a terminal. Two dims make a grid, cut
/// ones first, and each further cut dim gets a strip. It neither communicates nor needs values.
std::string draw(const DTensor& x);
/// With the ranks numbered in row-major order.
std::string draw(const Layout& layout);

/// The same as an SVG document, to scale and with a colour for each shard.
std::string draw_svg(const DTensor& x);
std::string draw_svg(const Layout& layout);
/// Writes that document. `path` holds either what it held before or the whole new file.
void save_svg(const std::string& path, const DTensor& x);
void save_svg(const std::string& path, const Layout& layout);

}  // namespace tessera
