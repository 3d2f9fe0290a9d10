#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tessera/mesh/device_mesh.h"
#include "tessera/models/config.h"

#include "tools/common/flag_parser.h"

namespace tessera::tools {

/// Reads a `--mesh` whose dims must be among `names`.
std::vector<MeshDim> parse_mesh_flag(const std::string& text,
                                     const std::vector<std::string>& names);
inline std::vector<MeshDim> parse_training_mesh(const std::string& text) {
  return parse_mesh_flag(text, {"pp", "dp", "fsdp", "ep", "cp", "tp"});
}

/// How many ranks to simulate for that mesh; zero under a launcher or in a dry run.
int simulated_ranks_for(const std::string& text, const std::vector<MeshDim>& dims);

/// It is 1 for a dim that the mesh lacks.
int64_t size_along(const DeviceMesh& mesh, const std::string& name);

/// Enough to keep a pipeline fairly busy, and with a row for each of the `replicas`, if there are
/// that many.
int64_t default_micro_batches(int64_t pp, int64_t batch, int64_t replicas);

/// Refuses a `--memory` that is given and no number of bytes.
void check_memory_flag(const FlagParser& parser, double bytes);

/// How a step is run, as tessera-train and tessera-plan both take it. None of it changes the
/// losses.
struct ParallelFlags {
  void add_to(FlagParser& parser);
  /// Checks them, and fills in what one implies.
  void complete(const FlagParser& parser);
  void apply_to(models::DecoderConfig& config) const;
  /// The flags that are not the default, each after a space.
  std::string text() const;

  bool recompute = false;
  int64_t recompute_every = 1;
  bool recompute_cheap_ops = false;
  bool shard_optimizer = false;
  std::string schedule = "1f1b";
  int64_t stages_per_rank = 1;
  std::optional<bool> regather = {};

 private:
  bool is_regather_given_ = false;
};

}  // namespace tessera::tools
