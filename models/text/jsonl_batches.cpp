#include "tessera/models/text/jsonl_batches.h"

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/hash.h"
#include "tessera/models/text/detail/jsonl_example.h"
#include "tessera/models/text/detail/jsonl_lines.h"
#include "tessera/models/training.h"

namespace tessera::models {

using detail::fail;
using detail::JsonlExample;

class JsonlBatches::Packer {
 public:
  Packer(const std::vector<std::string>& files, JsonlOptions options)
      : names_(detail::join(files)),
        options_(std::move(options)),
        lines_(files, [this](const std::string& line) {
          checksum_ = detail::mix(checksum_, JsonlExample(line, options_).checksum());
        }) {
    if (lines_.count() == 0)
      fail("{}: there is no example; write a JSON object on each line", names_);
    seek({});
  }

  void seek(const JsonlPosition& position) {
    const auto [pass, examples, tokens] = position;
    if (std::min({pass, examples, tokens}) < 0 || examples > lines_.count()) {
      fail(
          "{}: there are {} examples, so it cannot go on in pass {} after {} of them and {} tokens",
          names_, lines_.count(), pass, examples, tokens);
    }
    lines_.start(options_.shuffles ? std::optional(options_.seed) : std::nullopt, pass);
    lines_.skip(examples);
    at_ = position;
    example_.reset();
  }

  std::optional<Batch> next() {
    const int64_t length = options_.length;
    std::vector<int64_t> tokens;
    std::vector<int64_t> labels;
    std::vector<int64_t> documents;
    for (int64_t row = 1; row <= options_.batch && find_piece(); ++row) {
      int64_t document = 0;
      for (; find_piece() && std::ssize(tokens) + piece_size() <= row * length; ++document) {
        const int64_t size = piece_size();
        tokens.insert(tokens.end(), &example_->ids[at_.tokens], &example_->ids[at_.tokens] + size);
        labels.insert(labels.end(), &example_->labels[at_.tokens + 1],
                      &example_->labels[at_.tokens + 1] + size);
        documents.resize(tokens.size(), document);
        at_.tokens += size;
      }
      // The padding is one more document, without labels.
      tokens.resize(row * length, 0);
      labels.resize(row * length, kNoLabel);
      documents.resize(row * length, document);
    }
    if (tokens.empty()) return std::nullopt;
    return Batch{.tokens = Tensor::from(tokens, {-1, length}),
                 .labels = Tensor::from(labels, {-1, length}),
                 .documents = Tensor::from(documents, {-1, length})};
  }

  const JsonlPosition& position() const { return at_; }
  int64_t examples() const { return lines_.count(); }
  int64_t longest() const { return longest_; }
  uint64_t checksum() const { return checksum_; }

 private:
  /// The rest of the example, up to a row. Its last token is only a label.
  int64_t piece_size() const {
    return std::min(std::ssize(example_->ids) - 1 - at_.tokens, options_.length);
  }

  /// Goes on to the next piece that has a label. False at the end of a single pass.
  bool find_piece() {
    for (int64_t passed_over = 0;; ++passed_over) {
      if (!example_ && !read_example()) return false;
      for (; piece_size() > 0; at_.tokens += piece_size()) {
        const std::span piece(&example_->labels[at_.tokens + 1], piece_size());
        if (std::ranges::count(piece, kNoLabel) < piece_size()) return true;
      }
      // The rest of this pass and all of the next.
      if (passed_over > 2 * lines_.count())
        fail("{}: no example has a token to predict; give longer texts, or labels", names_);
      example_.reset();
      at_ = {at_.pass, at_.examples + 1, 0};
    }
  }

  bool read_example() {
    if (at_.examples == lines_.count()) {
      if (!options_.repeats) return false;
      seek({.pass = at_.pass + 1});
    }
    lines_.next(
        [this](const std::string& line) { example_.emplace(line, options_).tokenize(options_); });
    longest_ = std::max(longest_, std::ssize(example_->ids) - 1);
    return true;
  }

  std::string names_;
  JsonlOptions options_;
  uint64_t checksum_ = 0;
  detail::JsonlLines lines_;
  JsonlPosition at_;
  int64_t longest_ = 0;
  /// The one that `at_` is in, if it has been read.
  std::optional<JsonlExample> example_;
};

JsonlBatches::JsonlBatches(const std::vector<std::string>& files, JsonlOptions options) {
  if (files.empty() || options.batch < 1 || options.length < 1 ||
      options.batch > (int64_t{1} << 32) / options.length) {
    fail(
        "JsonlBatches: {} files, and batches of {}x{}; give a file or more, and from 1 to 2^32 "
        "tokens a batch",
        files.size(), options.batch, options.length);
  }
  packer_ = std::make_unique<Packer>(files, std::move(options));
}

JsonlBatches::~JsonlBatches() = default;

std::optional<Batch> JsonlBatches::next() { return packer_->next(); }
JsonlPosition JsonlBatches::position() const { return packer_->position(); }
void JsonlBatches::seek(const JsonlPosition& position) { packer_->seek(position); }
int64_t JsonlBatches::examples() const { return packer_->examples(); }
int64_t JsonlBatches::longest() const { return packer_->longest(); }
uint64_t JsonlBatches::checksum() const { return packer_->checksum(); }

}  // namespace tessera::models
