// The steps of the suite `indexing`.

#include "tests/conformance/step.h"

namespace tessera::conformance {
namespace {

std::vector<indexing::Index> indices_from(const Step& s, int first) {
  std::vector<indexing::Index> indices;
  for (int i = first; i < s.size(); ++i) {
    s[i].defined() ? indices.emplace_back(s[i]) : indices.emplace_back(indexing::Slice());
  }
  return indices;
}

const std::map<std::string, ReduceOp> kScatterReductions = {{"sum", ReduceOp::sum},
                                                            {"prod", ReduceOp::prod},
                                                            {"mean", ReduceOp::avg},
                                                            {"amax", ReduceOp::max},
                                                            {"amin", ReduceOp::min}};

const std::map<std::string, EmbeddingBagMode> kBagModes = {{"sum", EmbeddingBagMode::sum},
                                                           {"mean", EmbeddingBagMode::mean},
                                                           {"max", EmbeddingBagMode::max}};

}  // namespace

std::vector<DTensor> indexing_results(const std::string& op, const Step& s) {
  if (op == "index") return {s[0].index(indices_from(s, 1))};
  if (op == "index_put") return {index_put(s[0], indices_from(s, 2), s[1], {s("accumulate")})};
  if (op == "masked_select") return {masked_select(s[0], s[1])};
  if (op == "masked_scatter") return {masked_scatter(s[0], s[1], s[2])};
  if (op == "grouped_matmul") return {grouped_matmul(s[0], s[1], s[2])};
  if (op == "nonzero") return {nonzero(s[0])};
  if (op == "searchsorted") return {searchsorted(s[0], s[1], {s("right")})};
  if (op == "repeat") return {repeat(s[0], s("repeats").get<std::vector<int64_t>>())};
  if (op == "diagonal") return {diagonal(s[0], s("offset"), s("dim1"), s("dim2"))};
  if (op == "diag_embed") return {diag_embed(s[0])};
  if (op == "scatter_reduce") {
    return {scatter_reduce(s[0], s.dim(), s[1], s[2], kScatterReductions.at(s("reduce")))};
  }
  if (op == "embedding_bag")
    return {embedding_bag(s[0], s[1], s[2], {kBagModes.at(s("mode")), s[3]})};
  if (op != "unique") return {};
  const auto [values, inverse, counts] =
      unique(s[0], {.return_inverse = true, .return_counts = true});
  return {values, inverse, counts};
}

}  // namespace tessera::conformance
