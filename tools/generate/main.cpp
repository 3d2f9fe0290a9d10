// tessera-generate: continues prompts with a Hugging Face model, tensor, expert or pipeline
// parallel.

#include <algorithm>
#include <cmath>
#include <limits>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/safetensors.h"
#include "tessera/dtensor/distribute.h"
#include "tessera/models/models.h"
#include "tessera/nn/quantize.h"
#include "tessera/ops/random.h"

#include "tools/common/command_line.h"
#include "tools/common/parallel_flags.h"
#include "tools/generate/prompts.h"

namespace {

using namespace tessera;
using namespace tessera::models;
using namespace tessera::tools;
using detail::fail;

struct Flags {
  void add_to(FlagParser& parser) {
    parser.add_text("MODEL_DIR", folder,
                    "A Hugging Face folder: config.json, tokenizer.json, safetensors",
                    Presence::required);
    parser.add_text("--prompt", prompt, "The text to continue");
    parser.add_path("--prompts", prompts,
                    "A file with a prompt on each line, or - for the standard input");
    parser.add_number("--batch", batch, "How many of those prompts are decoded side by side", 1,
                      1 << 16);
    parser.add_number("--ranks", ranks,
                      "How many ranks to simulate; under mpirun the real ones are used", 1,
                      kMaxSimulatedRanks);
    parser.add_text(
        "--mesh", mesh,
        "Of pp, ep and tp, such as pp=2,tp=4; simulated unless under mpirun. -1 takes the rest");
    parser.add_device(device);
    parser.add_number("--max-new-tokens", max_new_tokens, "The most tokens to add", 0, 1 << 30);
    parser.add_switch("--ids", ids,
                      "Take and print token ids with spaces between them, in place of text");
    parser.add_switch("--int8", int8,
                      "Keep the weights as 8-bit integers, with a scale for each 32");
    parser.add_switch("--ignore-eos", ignore_eos, "Go on past the token that ends a text");
    parser.add_path("--dump-logits", dump_logits,
                    "Write the prompt's logits and input_ids to this safetensors file");
    parser.add_real(
        "--temperature", sampling.temperature,
        "0 takes the likeliest token, which is the default; with --top-k or --top-p that is 1");
    parser.add_number("--top-k", sampling.top_k, "Draw only from so many of the likeliest tokens",
                      0, 1 << 30);
    parser.add_real("--top-p", sampling.top_p,
                    "Draw only from the fewest that are together so likely");
    parser.add_real("--repetition-penalty", sampling.repetition_penalty,
                    "Makes earlier tokens less likely; by default that of generation_config.json");
    parser.add_number("--seed", seed, "For drawing tokens", 0, std::numeric_limits<int64_t>::max());
  }

  void complete(const FlagParser& parser) {
    if (parser.was_given("--prompt") == !prompts.empty()) {
      fail("{}; see --help", prompts.empty() ? "--prompt is required, or --prompts"
                                             : "give --prompt or --prompts, not both");
    }
    if (!prompts.empty() && !dump_logits.empty())
      fail("--dump-logits is for one prompt; give it with --prompt");
    if (!parser.was_given("--temperature") && (sampling.top_k > 0 || sampling.top_p < 1))
      sampling.temperature = 1;
    has_penalty = parser.was_given("--repetition-penalty");
    if (!std::isfinite(sampling.temperature) || sampling.temperature < 0) {
      fail("--temperature {} must be finite and 0 or more", sampling.temperature);
    }
    if (!(sampling.top_p > 0 && sampling.top_p <= 1))
      fail("--top-p {} must be above 0 and at most 1", sampling.top_p);
    if (!std::isfinite(sampling.repetition_penalty) || sampling.repetition_penalty <= 0) {
      fail("--repetition-penalty {} must be finite and above 0", sampling.repetition_penalty);
    }
  }

  std::vector<MeshDim> mesh_dims() const { return parse_mesh_flag(mesh, {"pp", "ep", "tp"}); }

  std::string folder;
  std::string mesh = "tp=-1";
  std::string prompt;
  std::string prompts;
  int64_t batch = 16;
  int64_t ranks = 0;
  Device device = Device::cpu;
  int64_t max_new_tokens = 32;
  bool ids = false;
  bool int8 = false;
  bool ignore_eos = false;
  std::string dump_logits;
  Sampling sampling;
  bool has_penalty = false;
  int64_t seed = 0;
};

void note(const std::string& text) { fmt::print(stderr, "tessera-generate: {}\n", text); }

/// What is added to one prompt: text, or without a tokenizer ids.
class Continuation {
 public:
  Continuation(const Tokenizer* tokenizer, int64_t most) : tokenizer_(tokenizer), most_(most) {}

  bool is_open() const { return !has_ended && count < most_; }
  /// Returns what the token adds to `text`.
  std::string add(int64_t token, bool ends_text) {
    has_ended = ends_text;
    const std::string added = tokenizer_ == nullptr ? (count > 0 ? " " : "") + std::to_string(token)
                              : ends_text           ? ""
                                                    : stream_.push(tokenizer_->decode(token));
    ++count;
    text += added;
    return added;
  }
  /// The bytes of an unfinished character, if any.
  std::string rest() { return stream_.finish(); }

  std::string text;
  int64_t count = 0;
  bool has_ended = false;

 private:
  const Tokenizer* tokenizer_;
  int64_t most_;
  Utf8Stream stream_;
};

class Job {
 public:
  Job(World& world, const Flags& flags)
      : world_(world), flags_(flags), speaks_(world.rank() == 0), sampling_(flags.sampling) {
    const DeviceMesh mesh(world, flags.mesh_dims(), {.device = flags.device});
    check_on_every_rank(world, [&] { read_input(); });
    share_tokens(mesh);
    model_.emplace(folder_->config);
    if (flags.int8) nn::quantize(*model_);
    shard(*model_, mesh);
    check_on_every_rank(world, [&] { folder_->load_weights(*model_, {.dtype = std::nullopt}); });
    if (!flags.has_penalty) sampling_.repetition_penalty = folder_->repetition_penalty;
    if (speaks_ && !folder_->unapplied_settings.empty()) {
      note("the model's generation settings " + detail::join(folder_->unapplied_settings) +
           " are not applied");
    }
  }

  void run() {
    for (size_t first = 0; first < tokens_.size(); first += flags_.batch) {
      continue_batch(first, std::min(tokens_.size(), first + flags_.batch));
    }
    if (speaks_ && has_empty_answer_ && folder_->has_chat_template()) {
      note(
          "the model ended at once: it is a chat model, and the prompt needs its chat template. In "
          "Python, "
          "tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) "
          "gives such a prompt");
    }
  }

 private:
  /// Only the rank that prints has the standard input, and needs the tokenizer.
  void read_input() {
    if (flags_.ranks != 0 && flags_.ranks != world_.size()) {
      fail("--ranks is {}, but the launcher started {}; leave it out under mpirun", flags_.ranks,
           world_.size());
    }
    folder_.emplace(flags_.folder);
    if (!speaks_) return;
    if (!flags_.ids) tokenizer_ = folder_->load_tokenizer();
    prompts_ = flags_.prompts.empty() ? std::vector<Prompt>{{"--prompt", flags_.prompt}}
                                      : read_prompts(flags_.prompts);
    for (const Prompt& prompt : prompts_)
      tokens_.push_back(encode_prompt(prompt, tokenizer(), folder_->config));
  }

  /// They travel as one list, in which -1 ends a prompt.
  void share_tokens(const DeviceMesh& mesh) {
    Tokens all;
    for (const Tokens& tokens : std::exchange(tokens_, {{}})) {
      all.insert(all.end(), tokens.begin(), tokens.end());
      all.push_back(-1);
    }
    for (const int64_t token :
         distribute_tensor(speaks_ ? Tensor::from(all) : Tensor(), mesh, Placements(mesh.ndim()))
             .to_vector<int64_t>()) {
      token < 0 ? void(tokens_.emplace_back()) : tokens_.back().push_back(token);
    }
    tokens_.pop_back();
  }

  const Tokenizer* tokenizer() const { return tokenizer_ ? &*tokenizer_ : nullptr; }

  void dump(const DTensor& logits) const {
    const Tensor whole = logits.squeeze(0).full_tensor().local();
    check_on_every_rank(world_, [&] {
      if (speaks_)
        save_safetensors(flags_.dump_logits,
                         {{"logits", whole}, {"input_ids", Tensor::from(tokens_[0])}});
    });
  }

  void continue_batch(size_t first, size_t end) {
    const std::vector<Tokens> texts(&tokens_[first], tokens_.data() + end);
    Generator generator(*model_, sampling_);
    const DTensor logits = generator.feed(texts, !flags_.dump_logits.empty());
    if (!flags_.dump_logits.empty()) dump(logits);
    // All ranks see the same logits, so they refuse them together.
    if (logits.isnan().any().item<bool>())
      throw AgreedRefusal(flags_.folder + ": the model gives NaN; its weights are damaged");

    std::vector<Continuation> added;
    added.reserve(texts.size());
    // The last token is never fed back, so it needs no place in the context.
    for (const Tokens& text : texts) {
      added.emplace_back(tokenizer(), std::min(flags_.max_new_tokens,
                                               folder_->config.context + 1 - std::ssize(text)));
    }
    const bool streams = speaks_ && flags_.prompts.empty();
    while (std::ranges::any_of(added, &Continuation::is_open)) {
      const Tokens next = generator.next();
      for (size_t i = 0; i < added.size(); ++i) {
        if (!added[i].is_open()) continue;
        const std::string piece = added[i].add(
            next[i], !flags_.ignore_eos && std::ranges::count(folder_->end_tokens, next[i]) > 0);
        if (streams) print_now(piece);
      }
    }
    for (size_t i = 0; speaks_ && i < added.size(); ++i) finish(prompts_[first + i], added[i]);
  }

  void finish(const Prompt& prompt, Continuation& added) {
    const bool is_alone = flags_.prompts.empty();
    const std::string rest = (is_alone ? "" : added.text) + added.rest();
    print_now(is_alone || flags_.ids ? rest + "\n" : json_line(prompt.text, rest));
    has_empty_answer_ |= added.has_ended && added.count == 1;
    if (added.has_ended || added.count == flags_.max_new_tokens) return;
    note(detail::text("{}stopped after {} new tokens, since the context of {} is full",
                      is_alone ? "" : prompt.source + ": ", added.count, folder_->config.context));
  }

  World& world_;
  const Flags& flags_;
  bool speaks_;
  Sampling sampling_;
  std::optional<ModelFolder> folder_;
  std::optional<Decoder> model_;
  std::optional<Tokenizer> tokenizer_;
  std::vector<Prompt> prompts_;
  std::vector<Tokens> tokens_;
  bool has_empty_answer_ = false;
};

}  // namespace

int main(int argc, char** argv) {
  Flags flags;
  FlagParser parser("Continues prompts with a language model, tensor, expert or pipeline parallel.",
                    "It reads the model types " + detail::join(model_types()) + ".");
  flags.add_to(parser);
  const auto ranks = [&] {
    flags.complete(parser);
    const bool follows_mesh = flags.ranks == 0 && parser.was_given("--mesh");
    return follows_mesh ? simulated_ranks_for(flags.mesh, flags.mesh_dims())
                        : static_cast<int>(flags.ranks);
  };
  return run_with_flags(parser, argc, argv, ranks, [&](World& world) {
    manual_seed(flags.seed);
    Job(world, flags).run();
  });
}
