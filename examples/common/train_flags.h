#pragma once

#include <string>
#include <vector>

#include "examples/common/flag_parser.h"
#include "examples/models/llama.h"

namespace tessera::examples {

/// What decides a run's losses. A checkpoint keeps it, so that `--resume` needs no other flag. The
/// default sizes divide by neither 2 nor 3 where a mesh cuts them.
struct RunSettings {
  LlamaConfig llama(bool recompute = false) const;

  std::string text;
  std::string init;
  int64_t steps = 200;
  int64_t seed = 0;
  /// Three times this learns no faster, and makes the losses of two meshes drift apart.
  double lr = 1e-3;
  /// Adam's first steps move every weight by the whole rate, however small its gradient. At the
  /// full rate they overshoot, which magnifies the rounding by which meshes differ.
  int64_t warmup = 20;
  double clip = 1;
  double dropout = 0;
  int64_t batch = 7;
  int64_t length = 95;
  bool in_order = false;
  bool bfloat16 = false;
  int64_t layers = 2;
  int64_t width = 100;
  int64_t hidden = 277;
  int64_t heads = 10;
  int64_t kv_heads = 0;
  /// What the files and the flags came to, for a resumed run to compare.
  std::string text_checksum;
  std::string model_shape;
};

/// Prints a line on the standard error.
void warn(const std::string& text);
/// Warns if a resumed run has another text, or a model of another shape.
void warn_of_changes(const RunSettings& saved, const RunSettings& now);

/// With its paths absolute.
std::string to_text(RunSettings settings);

struct TrainFlags : RunSettings {
  void add_to(FlagParser& parser);
  /// Takes what the checkpoint to resume has for the settings that the command line leaves out, and
  /// checks them all.
  void complete(FlagParser& parser, int argc, char** argv);

  std::vector<MeshDim> mesh_dims() const;
  int simulated_ranks() const;

  std::string mesh = "dp=-1";
  Device device = Device::cpu;
  bool sequence_parallel = false;
  bool recompute = false;
  bool compare = false;
  std::string save;
  int64_t save_every = 0;
  int64_t stop_after = 0;
  std::string resume;
  /// It stands for `save`, and for `resume` too once it holds a checkpoint.
  std::string run;
  /// Zero leaves it as the folder has it.
  int64_t keep = 0;
  std::string export_to;
  /// Those of the checkpoint to resume.
  RunSettings saved;
};

/// The name under which a checkpoint keeps the settings.
constexpr const char* kSettingsName = "settings";

}  // namespace tessera::examples
