#pragma once

#include <string>
#include <vector>

#include "tessera/mesh/device_mesh.h"
#include "tessera/models/config.h"
#include "tessera/models/text/jsonl_batches.h"

#include "tools/common/flag_parser.h"
#include "tools/common/parallel_flags.h"

namespace tessera::tools {

/// What decides a run's losses. A checkpoint keeps it, so that `--resume` needs no other flag. The
/// default sizes divide by neither 2 nor 3 where a mesh cuts them.
struct RunSettings {
  /// With experts it is a Mixtral.
  models::DecoderConfig llama() const;

  std::string text;
  std::vector<std::string> data;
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
  int64_t micro_batches = 1;
  /// Zero for no adapters, and for an alpha that equals the rank.
  int64_t lora = 0;
  double lora_alpha = 0;
  std::string lora_layers;
  int64_t layers = 2;
  int64_t width = 100;
  int64_t hidden = 277;
  int64_t heads = 10;
  int64_t kv_heads = 0;
  /// Zero for a model without experts.
  int64_t experts = 0;
  int64_t top_experts = 2;
  /// Below zero for the default.
  double balance_loss = -1;
  double z_loss = 0;
  /// What the files and the flags came to, for a resumed run to compare.
  std::string text_checksum;
  std::string model_shape;
  /// Where the next batch of `data` starts.
  models::JsonlPosition data_position;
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

  /// With `chooses_mesh`, it is the one dim "auto".
  std::vector<MeshDim> mesh_dims() const;
  bool chooses_mesh() const { return mesh == "auto" || mesh.starts_with("auto="); }
  bool has_searched_plan() const { return chooses_mesh() || memory > 0 || !plan.empty(); }
  int simulated_ranks() const;

  std::string mesh = "dp=-1";
  /// In bytes; zero for the hardware's.
  double memory = 0;
  std::string plan;
  Device device = Device::cpu;
  bool sequence_parallel = false;
  ParallelFlags parallel;
  /// If not, a pipeline takes its default.
  bool has_micro_batches = false;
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
  std::string export_adapter;
  std::vector<std::string> eval;
  int64_t eval_every = 0;
  bool int8 = false;
  std::string metrics;
  /// Those of the checkpoint to resume.
  RunSettings saved;
  /// About defaults that are probably not meant.
  std::vector<std::string> warnings;

 private:
  void check_search(const FlagParser& parser);
  void check_data(const FlagParser& parser);
  void check_experts(const FlagParser& parser);
  void check_adapters(const FlagParser& parser) const;
  void take_fine_tuning_defaults(const FlagParser& parser);
};

/// The name under which a checkpoint keeps the settings.
constexpr const char* kSettingsName = "settings";

}  // namespace tessera::tools
