// tessera-encode: runs BERT or the encoder of T5 from a Hugging Face folder, on any mesh.

#include <algorithm>
#include <cstdio>
#include <iostream>

#include "tessera/tessera.h"

#include "examples/encoders/bert.h"
#include "examples/encoders/flags.h"
#include "examples/encoders/t5.h"

using namespace tessera;
using namespace tessera::examples;

namespace {

std::unique_ptr<Encoder> load(const Flags& flags, const DeviceMesh& mesh, bool has_tp) {
  const ConfigFile config(flags.folder + "/config.json");
  std::unique_ptr<Encoder> model;
  if (config.choice("model_type", {"bert", "t5"}) == "t5") {
    model = std::make_unique<T5Encoder>(config);
  } else {
    model = std::make_unique<Bert>(config);
  }
  if (has_tp) nn::parallelize(*model, mesh["tp"], model->tensor_parallel_plan());
  if (flags.random_weights) {
    nn::initialize(*model, mesh);
    return model;
  }
  const SafetensorsReader files = SafetensorsReader::open(flags.folder);
  PretrainedOptions options;
  for (const std::string& name : files.names()) {
    for (const std::string& start : model->unused_weights()) {
      if (name.starts_with(start)) options.ignored.push_back(name);
    }
  }
  load_pretrained(*model, mesh, files, options);
  return model;
}

void run(World& world, const Flags& flags) {
  const std::vector<MeshDim> dims = parse_mesh_dims(flags.mesh);
  const DeviceMesh mesh(world, dims, {.device = parse_device(flags.device)});
  Placements placements;
  for (const MeshDim& dim : dims) {
    placements.push_back(dim.name == "tp" ? Placement(Replicate())
                                          : Shard(dim.name == "dp" ? 0 : 1));
  }
  const DTensor ids =
      distribute_tensor(padded_ids(flags.ids), mesh, placements, {.from_own_copy = true});
  const std::unique_ptr<Encoder> model =
      load(flags, mesh, std::ranges::count(dims, "tp", &MeshDim::name) > 0);

  const NoGrad no_grad;
  const int64_t weights = memory_stats(mesh.device()).bytes_in_use;
  reset_peak_memory();
  const DTensor is_token = ids >= 0;
  const DTensor features =
      (*model)(maximum(ids, 0), is_token, flags.composed ? composed_attention : attention);
  const int64_t peak = memory_stats(mesh.device()).peak_bytes - weights;

  const DTensor counts = unsqueeze(is_token, 2);
  const std::vector<float> means =
      (sum(where(counts, features, 0), 1) / sum(counts, 1)).to_vector<float>();
  const Tensor all = flags.output.empty() ? Tensor() : features.full_tensor().local();
  if (world.rank() != 0) return;
  if (all.defined()) save_safetensors(flags.output, {{"features", all}});
  for (int64_t i = 0; i < std::ssize(means); ++i) {
    std::cout << means[i] << ((i + 1) % features.size(2) == 0 ? '\n' : ' ');
  }
  std::fprintf(stderr, "rank 0 held at most %.1f MB beside its weights\n",
               static_cast<double>(peak) / 1e6);
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App app(
      "Runs BERT (such as all-MiniLM-L6-v2) or the encoder of T5, and prints a line for each row: "
      "the mean of its tokens' features. It takes token ids, since it has no WordPiece or "
      "SentencePiece tokenizer.");
  Flags flags(app);
  CLI11_PARSE(app, argc, argv);
  try {
    return launch(argc, argv, [&](World& world) { run(world, flags); },
                  {.simulated_ranks = simulated_ranks(flags.mesh)});
  } catch (const Error& error) {
    std::cerr << "tessera-encode: " << error.what() << '\n';
    return 1;
  }
}
