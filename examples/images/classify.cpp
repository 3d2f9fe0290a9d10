// tessera-classify: runs a ResNet from a Hugging Face folder on one image, whose rows and columns
// are cut over the ranks. It prints the best classes, and draws where the network saw the first.

#include <cstdio>
#include <fstream>

#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include "examples/images/picture.h"
#include "examples/images/resnet.h"

using namespace tessera;
using namespace tessera::examples;

namespace {

struct Flags {
  std::string folder;
  std::string image;
  std::string picture = "seen.png";
  std::string output;
  int64_t size = 224;
  int columns = 1;
  bool random_weights = false;
};

void classify(World& world, const Flags& flags) {
  const DeviceMesh mesh(world, {-1, flags.columns});
  std::ifstream file(flags.folder + "/config.json");
  const auto config = nlohmann::json::parse(file, nullptr, false);
  if (!config.is_object() || config.value("layer_type", "") != "bottleneck")
    throw Error(flags.folder + ": it needs the config.json of a ResNet with bottleneck blocks");
  const ResNet model(config.at("embedding_size"), config.at("hidden_sizes"), config.at("depths"),
                     std::ssize(config.at("id2label")));
  if (flags.random_weights) {
    nn::initialize(model, mesh);
  } else {
    std::vector<std::string> counters;
    for (const auto& [name, part] : model.named_modules())
      counters.push_back(name + ".num_batches_tracked");
    load_pretrained(model, mesh, SafetensorsReader::open(flags.folder), {.ignored = counters});
  }
  model.eval();
  const NoGrad unrecorded;

  const DTensor image =
      distribute_tensor(read_picture(flags.image), mesh, {Shard(1), Shard(2)}).unsqueeze(0) / 255;
  const auto for_colours = [&](const std::vector<float>& values) {
    return distribute_tensor(Tensor::from(values, {3, 1, 1}), mesh, {Replicate(), Replicate()});
  };
  const DTensor resized = adaptive_avg_pool2d(image, flags.size);
  const DTensor pixels =
      (resized - for_colours({0.485, 0.456, 0.406})) / for_colours({0.229, 0.224, 0.225});
  const DTensor scores = model.scores(pixels);
  const DTensor logits = mean(scores, {1, 2});

  const auto [shares, classes] = topk(softmax(logits[0], 0), 3);
  const std::vector<int64_t> best = classes.to_vector<int64_t>();
  const std::vector<double> percent = (100 * shares).to_vector<double>();
  for (size_t i = 0; i < best.size() && world.rank() == 0; ++i) {
    const std::string label = config.at("id2label").at(std::to_string(best[i]));
    std::printf("%5.1f%% %s\n", percent[i], label.c_str());
  }
  const DTensor seen = select(scores, -1, best[0]).unsqueeze(0);
  const DTensor heat = (seen - min(seen)) / (max(seen) - min(seen) + 1e-9);
  write_picture(flags.picture,
                (resized * (0.2 + 0.8 * interpolate(heat, flags.size, Interpolation::linear)))[0]);
  if (flags.output.empty()) return;
  const std::map<std::string, Tensor> saved = {{"pixel_values", pixels.full_tensor().local()},
                                               {"logits", logits.full_tensor().local()}};
  if (world.rank() == 0) save_safetensors(flags.output, saved);
}

}  // namespace

int main(int argc, char** argv) try {
  Flags flags;
  CLI::App app("Classifies an image that is cut over the ranks.");
  app.add_option("folder", flags.folder, "With config.json and safetensors")->required();
  app.add_option("image", flags.image, "A PNG or JPEG")->required();
  app.add_option("--picture", flags.picture, "The PNG to write");
  app.add_option("--output", flags.output,
                 "Save the input and the logits as this safetensors file");
  app.add_option("--size", flags.size, "The rows and columns to resize to")
      ->check(CLI::Range(1, 1 << 16));
  app.add_option("--columns", flags.columns,
                 "Into how many parts to cut the columns; the other ranks cut the rows")
      ->check(CLI::PositiveNumber);
  app.add_flag("--random-weights", flags.random_weights, "Read only config.json");
  CLI11_PARSE(app, argc, argv);
  return launch(argc, argv, [&](World& world) { classify(world, flags); });
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
