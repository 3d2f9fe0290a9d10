// The ops of the suite `math` as calls of the public API.

#include "tests/conformance/step.h"

namespace tessera::conformance {
namespace {

using S = const Step&;

const std::map<std::string, DTensor (*)(const DTensor&)> kOfOne = {
    {"tan", tan},       {"asin", asin},   {"acos", acos},   {"atan", atan},
    {"sinh", sinh},     {"cosh", cosh},   {"asinh", asinh}, {"atanh", atanh},
    {"exp2", exp2},     {"log2", log2},   {"log10", log10}, {"ceil", ceil},
    {"round", round},   {"trunc", trunc}, {"erfc", erfc},   {"erfinv", erfinv},
    {"lgamma", lgamma}, {"isinf", isinf}, {"mish", mish},   {"logsigmoid", logsigmoid}};

const std::map<std::string, DTensor (*)(const TensorOrScalar&, const TensorOrScalar&)> kOfTwo = {
    {"atan2", atan2},
    {"logaddexp", logaddexp},
    {"hypot", hypot},
    {"bitwise_and", bitwise_and},
    {"bitwise_or", bitwise_or},
    {"bitwise_xor", bitwise_xor},
    {"logical_xor", logical_xor}};

const std::map<std::string, DTensor (*)(S)> kOfStep = {
    {"softplus", [](S s) { return softplus(s[0]); }},
    {"elu", [](S s) { return elu(s[0]); }},
    {"outer", [](S s) { return outer(s[0], s[1]); }},
    {"leaky_relu", [](S s) { return leaky_relu(s[0], s.real("negative_slope")); }},
    {"nan_to_num",
     [](S s) {
       return nan_to_num(s[0], {s.real("nan"), s.real("posinf"), s.real("neginf")});
     }},
    {"cumprod", [](S s) { return cumprod(s[0], s.dim()); }},
    {"logcumsumexp", [](S s) { return logcumsumexp(s[0], s.dim()); }},
    {"diff", [](S s) { return diff(s[0], 1, s.dim()); }},
    {"median", [](S s) { return median(s[0], s.dim(), {s("keepdim")}).values; }},
    {"normalize", [](S s) { return normalize(s[0], {.dim = s.dim(), .eps = s.real("eps")}); }},
    {"cosine_similarity",
     [](S s) {
       return cosine_similarity(s[0], s[1], {s.dim(), s.real("eps")});
     }},
    {"l1_loss", [](S s) { return l1_loss(s[0], s[1], {s.reduction()}); }},
    {"kl_div", [](S s) { return kl_div(s[0], s[1], {s.reduction()}); }},
    {"huber_loss",
     [](S s) {
       return huber_loss(s[0], s[1], {s.reduction(), s.real("delta")});
     }},
    {"nll_loss",
     [](S s) {
       return nll_loss(s[0], s[1], {{}, s("ignore_index"), s.reduction()});
     }},
    {"soft_cross_entropy",
     [](S s) { return cross_entropy(s[0], s[1], {.reduction = s.reduction()}); }},
};

}  // namespace

std::vector<DTensor> math_results(const std::string& op, S s) {
  if (kOfOne.contains(op)) return {kOfOne.at(op)(s[0])};
  if (kOfTwo.contains(op)) return {kOfTwo.at(op)(s.value(0), s.value(1))};
  if (kOfStep.contains(op)) return {kOfStep.at(op)(s)};
  if (op != "cummax") return {};
  const auto [values, indices] = cummax(s[0], s.dim());
  return {values, indices};
}

}  // namespace tessera::conformance
