// tessera-generate: continues a prompt with a Hugging Face model, tensor parallel.

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <sstream>

#include <fmt/core.h>

#include "tessera/dtensor/distribute.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/random.h"
#include "tessera/ops/reductions.h"

#include "examples/common/command_line.h"
#include "examples/common/decoder.h"
#include "examples/common/model_folder.h"
#include "examples/text/tokenizer.h"
#include "examples/text/utf8_stream.h"

namespace {

using namespace tessera;
using namespace tessera::examples;

struct Flags {
  std::string folder;
  std::string prompt;
  int64_t ranks = 0;
  Device device = Device::cpu;
  int64_t max_new_tokens = 32;
  bool ids = false;
  bool ignore_eos = false;
  std::string dump_logits;
  Sampling sampling;
  int64_t seed = 0;
};

std::vector<int64_t> parse_ids(const std::string& text) {
  std::vector<int64_t> ids;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    const auto [end, error] =
        std::from_chars(word.data(), word.data() + word.size(), ids.emplace_back());
    if (error != std::errc() || end != word.data() + word.size()) {
      throw Error(
          fmt::format("--prompt: \"{}\" is not a token id; with --ids, give whole numbers with "
                      "spaces between them",
                      word));
    }
  }
  return ids;
}

void check_prompt(const std::vector<int64_t>& prompt, const ModelFolder& folder) {
  if (prompt.empty()) throw Error("--prompt: it has no tokens; give some text to continue");
  if (std::ssize(prompt) > folder.context) {
    throw Error(
        fmt::format("--prompt: it has {} tokens, but the model's context holds {}; shorten it",
                    prompt.size(), folder.context));
  }
  for (const int64_t id : prompt) {
    if (id >= 0 && id < folder.vocabulary) continue;
    throw Error(fmt::format("--prompt: the token id {} is not in the model's vocabulary, 0 to {}",
                            id, folder.vocabulary - 1));
  }
}

void check_sampling(const Sampling& sampling) {
  if (!std::isfinite(sampling.temperature) || sampling.temperature < 0) {
    throw Error(fmt::format("--temperature {} must be finite and 0 or more", sampling.temperature));
  }
  if (!(sampling.top_p > 0 && sampling.top_p <= 1)) {
    throw Error(fmt::format("--top-p {} must be above 0 and at most 1", sampling.top_p));
  }
}

/// Turns tokens into what is printed: text, or without a tokenizer their ids.
class Output {
 public:
  explicit Output(const std::optional<Tokenizer>& tokenizer) : tokenizer_(tokenizer) {}

  void add(int64_t token, bool ends_text) {
    if (!tokenizer_) {
      print_now(fmt::format("{}{}", std::exchange(separator_, " "), token));
    } else if (!ends_text) {
      print_now(stream_.push(tokenizer_->decode(token)));
    }
  }
  void finish() { print_now(stream_.finish() + "\n"); }

 private:
  const std::optional<Tokenizer>& tokenizer_;
  Utf8Stream stream_;
  const char* separator_ = "";
};

void generate(World& world, const Flags& flags) {
  if (flags.ranks != 0 && flags.ranks != world.size()) {
    throw Error(fmt::format("--ranks is {}, but the launcher started {}; leave it out under mpirun",
                            flags.ranks, world.size()));
  }
  check_sampling(flags.sampling);
  manual_seed(flags.seed);
  const bool speaks = world.rank() == 0;
  const ModelFolder folder = ModelFolder::open(flags.folder);

  // Only the rank that prints needs the tokenizer. It tells the others the prompt.
  std::optional<Tokenizer> tokenizer;
  std::vector<int64_t> prompt;
  if (speaks) {
    if (!flags.ids) tokenizer = Tokenizer::load(flags.folder + "/tokenizer.json");
    prompt = tokenizer ? tokenizer->encode(flags.prompt) : parse_ids(flags.prompt);
    check_prompt(prompt, folder);
  }
  const DeviceMesh mesh(world, {{"tp", -1}}, {.device = flags.device});
  prompt = distribute_tensor(speaks ? Tensor::from(prompt) : Tensor(), mesh, {Replicate()})
               .to_vector<int64_t>();
  folder.load(mesh);

  Decoder decoder(*folder.model, mesh);
  DTensor logits = decoder.feed(prompt, !flags.dump_logits.empty());
  if (!flags.dump_logits.empty()) {
    const Tensor whole = logits.full_tensor().local();
    if (speaks) {
      save_safetensors(flags.dump_logits, {{"logits", whole}, {"input_ids", Tensor::from(prompt)}});
    }
  }

  Output output(tokenizer);
  // The last token is never fed back, so it needs no place in the context.
  const int64_t room = folder.context + 1 - std::ssize(prompt);
  const int64_t most = std::min(flags.max_new_tokens, room);
  bool ended = false;
  for (int64_t made = 1; made <= most && !ended; ++made) {
    if (any(isnan(logits)).item<bool>()) {
      throw Error(flags.folder + ": the model gives NaN; its weights are damaged");
    }
    const int64_t token = Decoder::choose(logits, flags.sampling);
    ended = !flags.ignore_eos && std::ranges::count(folder.end_tokens, token) > 0;
    if (speaks) output.add(token, ended);
    if (made < most && !ended) logits = decoder.feed({token});
  }
  if (speaks) output.finish();
  if (speaks && !ended && room < flags.max_new_tokens) {
    fmt::print(stderr,
               "tessera-generate: stopped after {} new tokens, since the context of {} is full\n",
               room, folder.context);
  }
}

}  // namespace

int main(int argc, char** argv) {
  Flags flags;
  FlagParser parser("Continues a prompt with a GPT-2 or Llama model, tensor parallel.");
  parser.add_text("MODEL_DIR", flags.folder,
                  "A Hugging Face folder: config.json, tokenizer.json, safetensors",
                  Presence::required);
  parser.add_text("--prompt", flags.prompt, "The text to continue", Presence::required);
  parser.add_number("--ranks", flags.ranks,
                    "How many ranks to simulate; under mpirun the real ones are used", 1,
                    kMaxSimulatedRanks);
  parser.add_device(flags.device);
  parser.add_number("--max-new-tokens", flags.max_new_tokens, "The most tokens to add", 0, 1 << 30);
  parser.add_switch("--ids", flags.ids,
                    "Take and print token ids with spaces between them, in place of text");
  parser.add_switch("--ignore-eos", flags.ignore_eos, "Go on past the token that ends a text");
  parser.add_path("--dump-logits", flags.dump_logits,
                  "Write the prompt's logits and input_ids to this safetensors file");
  parser.add_real(
      "--temperature", flags.sampling.temperature,
      "0 takes the likeliest token, which is the default; with --top-k or --top-p that is 1");
  parser.add_number("--top-k", flags.sampling.top_k,
                    "Draw only from so many of the likeliest tokens", 0, 1 << 30);
  parser.add_real("--top-p", flags.sampling.top_p,
                  "Draw only from the fewest that are together so likely");
  parser.add_number("--seed", flags.seed, "For drawing tokens", 0,
                    std::numeric_limits<int64_t>::max());
  const auto ranks = [&] {
    if (!parser.was_given("--temperature") &&
        (flags.sampling.top_k > 0 || flags.sampling.top_p < 1)) {
      flags.sampling.temperature = 1;
    }
    return static_cast<int>(flags.ranks);
  };
  return run_with_flags(parser, argc, argv, ranks, [&](World& world) { generate(world, flags); });
}
