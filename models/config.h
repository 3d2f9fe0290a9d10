#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace tessera::models {

/// Rotary positions. A pair of a head's dims turns by an angle for each position, and scaling slows
/// some pairs down by `factor`, so that the model reaches further than it was trained to.
struct Rope {
  enum class Scaling : uint8_t {
    none,
    /// All pairs.
    linear,
    /// Those that make fewer than `low_turns` turns in the original context, and none that make
    /// more than `high_turns`. Between the two, llama3 blends by turns and yarn by the pair's
    /// number.
    llama3,
    yarn,
  };

  double theta = 10000;
  /// How many of a head's first dims turn; by default all.
  std::optional<int64_t> dims = {};
  Scaling scaling = Scaling::none;
  double factor = 1;
  int64_t original_context = 0;
  double low_turns = 1;
  double high_turns = 32;
  /// Whether yarn's blend starts and ends at whole pairs.
  bool truncates = true;
  /// Multiplies the cosines and the sines.
  double gain = 1;
};

enum class Activation : uint8_t { silu, gelu, gelu_tanh, relu };

/// The mixtures of experts that take the place of the MLPs, for the model types that have them.
struct ExpertsConfig {
  int64_t count = 0;
  int64_t top_k = 2;
  /// The inner size of each expert, and of the shared one, if any.
  int64_t hidden = 0;
  int64_t shared_hidden = 0;
  /// Whether the probabilities of a token's experts are divided by their sum.
  bool normalize = true;
  /// The layers that keep their MLP.
  std::vector<int64_t> dense_layers = {};

  /// Training adds the losses of `moe::RouterLog` with these factors.
  double balance_loss = 0;
  double z_loss = 0;
  bool pools_layers = true;

  bool is_in_layer(int64_t layer) const;
};

/// A decoder-only transformer. The defaults are a Llama's.
struct DecoderConfig {
  int64_t vocabulary;
  int64_t layers;
  int64_t width;
  /// The inner size of the MLP.
  int64_t hidden;
  int64_t heads;
  int64_t kv_heads = heads;
  int64_t depth = heads > 0 ? width / heads : 0;
  /// One of `model_types()`. It decides which parts a block has, and their names.
  std::string model_type = "llama";
  /// The most tokens that the model can see.
  int64_t context = 2048;
  double eps = 1e-5;
  Activation activation = Activation::silu;
  /// Whether the head shares the embedding's weight.
  bool tied = false;
  bool attention_bias = false;
  bool mlp_bias = false;
  /// Attention and the MLP both read the block's input, and not one the other's output.
  bool parallel_residual = false;

  Rope rope = {};
  /// For each layer, how many of the last tokens it sees; none for all. It may be empty.
  std::vector<std::optional<int64_t>> windows = {};
  /// For the layers that have a window, if theirs differs.
  std::optional<Rope> window_rope = {};
  /// By default 1 / sqrt(depth).
  std::optional<double> attention_scale = {};
  std::optional<double> attention_softcap = {};
  std::optional<double> logit_softcap = {};

  /// The token whose row of the embedding gets no gradient from look-ups.
  std::optional<int64_t> padding_token = {};
  /// On the attention weights, and on what each branch adds to the residual stream.
  double dropout = 0;
  /// Blocks keep only their inputs for backward.
  bool recompute = false;
  /// With that: only the first of every so many blocks does, and it keeps the results of its
  /// products and its attention too.
  int64_t recompute_every = 1;
  bool recompute_cheap_ops_only = false;

  ExpertsConfig experts = {};
  /// Factors of the embeddings, of what each branch adds to the residual stream, and of the logits.
  double embedding_scale = 1;
  double residual_scale = 1;
  double logit_scale = 1;
};

/// "gpt2", "llama", "mistral", ...
std::vector<std::string> model_types();

struct ReadConfigOptions {
  /// Passes over what changes only values, such as quantisation or a kind of rotation that is not
  /// implemented. The model then serves only for dry runs.
  bool sizes_only = false;
};
/// Reads a config.json as transformers does, with its defaults. A field that changes the result and
/// is not implemented is refused by name. Its rates of dropout are left out.
DecoderConfig read_config(const std::string& path, const ReadConfigOptions& options = {});

/// What decides the meaning of the weights, on one line.
std::string to_string(const DecoderConfig& config);

}  // namespace tessera::models
