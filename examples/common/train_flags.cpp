// tessera-train: trains a small Llama on the bytes of a text, data, context and tensor parallel.

#include <cmath>
#include <limits>

#include <CLI/CLI.hpp>
#include <fmt/core.h>

#include "examples/common/command_line.h"
#include "examples/common/corpus.h"
#include "examples/common/decoder.h"
#include "examples/common/progress.h"
#include "examples/common/training.h"
#include "examples/text/utf8_stream.h"

namespace {

using namespace tessera;
using namespace tessera::examples;

/// The default sizes divide by neither 2 nor 3 where a mesh cuts them.
struct Flags {
  std::string text;
  std::string mesh = "dp=-1";
  int64_t steps = 200;
  int64_t seed = 0;
  /// Three times this learns no faster, and makes the losses of two meshes drift apart.
  double lr = 1e-3;
  /// Adam's first steps move every weight by the whole rate, however small its gradient. At the
  /// full rate they overshoot, which magnifies the rounding by which meshes differ.
  int64_t warmup = 20;
  int64_t batch = 7;
  int64_t length = 95;
  LlamaConfig model = {
      .vocabulary = 256, .layers = 2, .width = 100, .hidden = 277, .heads = 10, .kv_heads = 0};
  bool compare = false;
};

/// The dims in the order given, and then those that were left out.
std::vector<MeshDim> mesh_dims(const Flags& flags) {
  std::vector<MeshDim> dims = parse_mesh_dims(flags.mesh);
  for (const MeshDim& dim : dims) {
    if (dim.name != "dp" && dim.name != "cp" && dim.name != "tp")
      throw Error(fmt::format("--mesh: there is no dim \"{}\"; use dp, cp and tp", dim.name));
  }
  for (const char* name : {"dp", "cp", "tp"}) {
    if (std::none_of(dims.begin(), dims.end(),
                     [&](const MeshDim& dim) { return dim.name == name; }))
      dims.emplace_back(name, 1);
  }
  return dims;
}

int simulated_ranks(const Flags& flags) {
  if (find_launcher()) return 0;
  double ranks = 1;
  for (const MeshDim& dim : mesh_dims(flags)) ranks *= static_cast<double>(std::abs(dim.size));
  if (ranks > kMaxSimulatedRanks) {
    throw Error(fmt::format("--mesh {} has {:.0f} ranks, but the simulator holds {}; use mpirun",
                            flags.mesh, ranks, kMaxSimulatedRanks));
  }
  return static_cast<int>(ranks);
}

LlamaConfig checked_model(const Flags& flags) {
  LlamaConfig config = flags.model;
  // Rotary positions need an even depth. The heads need not add up to the width.
  config.depth = std::max<int64_t>(config.width / config.heads / 2 * 2, 2);
  if (config.kv_heads == 0)
    config.kv_heads = config.heads % 2 == 0 ? config.heads / 2 : config.heads;
  if (config.heads % config.kv_heads != 0)
    throw Error(fmt::format("--heads {} must be a multiple of --kv-heads {}", config.heads,
                            config.kv_heads));
  return config;
}

/// The model's continuation of the text's opening, made safe for a terminal.
std::string sample(const Llama& model, const DeviceMesh& mesh, Corpus& corpus, int64_t length) {
  constexpr double kTemperature = 0.7;
  // It has seen no longer rows.
  const int64_t total = std::min<int64_t>(length + 1, 256);
  std::vector<int64_t> tokens = corpus.opening(std::max<int64_t>(total / 8, 1));
  Decoder decoder(model, mesh);
  for (std::vector<int64_t> unread = tokens; std::ssize(tokens) < total; unread = {tokens.back()}) {
    tokens.push_back(Decoder::choose(decoder.feed(unread), kTemperature));
  }
  std::string bytes;
  for (const int64_t token : tokens) {
    // UTF-8 has a second set of control characters, 0xc2 and then 0x80 to 0x9f.
    const bool high_control = token >= 0x80 && token < 0xa0 && bytes.ends_with('\xc2');
    if (high_control) bytes.pop_back();
    const bool control = high_control || (token < ' ' && token != '\n') || token == 0x7f;
    bytes += control ? ' ' : static_cast<char>(token);
  }
  Utf8Stream stream;
  const std::string whole = stream.push(bytes);
  return whole + stream.finish();
}

void train(World& world, const Flags& flags) {
  const bool speaks = world.rank() == 0;
  const DeviceMesh mesh(world, mesh_dims(flags));
  const LlamaConfig config = checked_model(flags);
  if (!std::isfinite(flags.lr) || flags.lr < 0)
    throw Error(fmt::format("--lr {} must be finite and 0 or more", flags.lr));
  Corpus corpus(flags.text, flags.length, flags.seed);

  std::optional<Training> alone;
  if (flags.compare && speaks)
    alone.emplace(config, DeviceMesh(world, {{"dp", 1}, {"cp", 1}, {"tp", 1}}, {.ranks = {0}}),
                  flags.seed, flags.lr);
  Training sharded(config, mesh, flags.seed, flags.lr);
  if (speaks) {
    int64_t weights = 0;
    for (const DTensor& parameter : sharded.model().parameters()) weights += parameter.numel();
    print_now(fmt::format(
        "A Llama of {} weights ({}/{} heads, hidden {}) on {} bytes, in batches of {}x{}, on {} "
        "{}\n",
        weights, config.heads, config.kv_heads, config.hidden, corpus.size(), flags.batch,
        flags.length, find_launcher() ? "the" : "a simulated", to_string(mesh)));
  }

  Progress progress(flags.steps, flags.batch * flags.length);
  for (int64_t step = 1; step <= flags.steps; ++step) {
    const Tensor rows = corpus.draw(flags.batch);
    const double lr =
        flags.lr * std::min(1.0, static_cast<double>(step) / static_cast<double>(flags.warmup));
    sharded.set_learning_rate(lr);
    if (alone) alone->set_learning_rate(lr);
    const double loss = sharded.step(rows);
    if (!std::isfinite(loss))
      throw Error(
          fmt::format("the loss is {} at step {}; lower --lr from {}", loss, step, flags.lr));
    if (speaks)
      progress.report(step, loss, alone ? std::optional(alone->step(rows)) : std::nullopt);
  }
  const std::string text = sample(sharded.model(), mesh, corpus, flags.length);
  if (speaks) print_now("sample:\n" + text + "\n");
}

}  // namespace

int main(int argc, char** argv) {
  Flags flags;
  CLI::App app("Trains a small byte-level Llama with AdamW, and ends with a sample.");
  app.option_defaults()->always_capture_default();
  const auto add_size = [&](const char* name, int64_t& value, const char* help, int64_t most) {
    add_number(app, name, value, help, 1, most);
  };
  add_path(app, "--text", flags.text, "The file to learn; by default Tessera's manual");
  app.add_option(
      "--mesh", flags.mesh,
      "Such as dp=2,cp=2,tp=2; simulated unless under mpirun. A dim left out is 1, and -1 "
      "takes the rest");
  add_size("--steps", flags.steps, "Optimizer steps", 1 << 30);
  add_number(app, "--seed", flags.seed, "For the weights, the batches and the sample", 0,
             std::numeric_limits<int64_t>::max());
  app.add_option("--lr", flags.lr, "The learning rate");
  add_size("--warmup", flags.warmup, "The step at which the rate has risen to --lr", 1 << 30);
  add_size("--batch", flags.batch, "Rows in a step, over all ranks", 1 << 16);
  add_size("--length", flags.length, "Tokens in a row", 1 << 20);
  add_size("--layers", flags.model.layers, "Transformer blocks", 1024);
  add_size("--width", flags.model.width, "The size of the residual stream", 1 << 16);
  add_size("--hidden", flags.model.hidden, "The inner size of the MLP", 1 << 18);
  add_size("--heads", flags.model.heads, "Query heads", 1024);
  add_size("--kv-heads", flags.model.kv_heads,
           "Key and value heads; by default half of --heads if that is even", 1024);
  app.add_flag("--compare", flags.compare,
               "Train on one rank too, and show its losses beside the mesh's");
  return run_with_flags(
      app, argc, argv, [&] { return simulated_ranks(flags); },
      [&](World& world) { train(world, flags); });
}
