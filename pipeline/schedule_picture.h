#pragma once

#include <string>

#include "tessera/pipeline/schedule.h"

namespace tessera {

/// A line for each rank along the time, with its peak of activations, and the idle share. A
/// backward takes twice as long as any other action. The middle of a long schedule is left out.
std::string draw(const nn::PipelineSchedule& schedule);
/// The same as an SVG document.
std::string draw_svg(const nn::PipelineSchedule& schedule);
/// Writes that document. `path` holds either what it held before or the whole new file.
void save_svg(const std::string& path, const nn::PipelineSchedule& schedule);

}  // namespace tessera
