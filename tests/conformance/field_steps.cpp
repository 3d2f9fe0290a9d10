// The steps of the suites `spatial` and `spectral`.

#include "tests/conformance/step.h"

namespace tessera::conformance {
namespace {

std::vector<int64_t> list_of(const Step& s, const char* keyword) {
  if (s(keyword).is_null()) return {};
  return s(keyword).is_array() ? s(keyword).get<std::vector<int64_t>>()
                               : std::vector<int64_t>{s(keyword)};
}

/// That of three functions which is for the spatial dims of the first argument.
template <class Function>
Function* by_dims(const Step& s, Function* one, Function* two, Function* three) {
  return std::array{one, two, three}.at(s[0].ndim() - 3);
}

const std::map<std::string, PadMode> kPadModes = {{"circular", PadMode::circular},
                                                  {"reflect", PadMode::reflect},
                                                  {"replicate", PadMode::replicate}};

const std::map<std::string, DTensor (*)(const DTensor&)> kParts = {
    {"real", real}, {"imag", imag}, {"conj", conj}, {"angle", angle}};

const std::map<std::string, DTensor (*)(const DTensor&, const Dims&, const fft::Options&)>
    kTransforms = {
        {"fftn", fft::fftn}, {"ifftn", fft::ifftn}, {"rfftn", fft::rfftn}, {"irfftn", fft::irfftn}};

DTensor transform(const std::string& op, const Step& s) {
  Dims dims;
  dims.append(list_of(s, "dim"));
  const fft::Norm norm = s("norm") == "ortho"     ? fft::Norm::ortho
                         : s("norm") == "forward" ? fft::Norm::forward
                                                  : fft::Norm::backward;
  return kTransforms.at(op)(s[0], dims,
                            {op == "irfftn" ? list_of(s, "s") : std::vector<int64_t>(), norm});
}

}  // namespace

std::vector<DTensor> field_results(const std::string& op, const Step& s) {
  if (op == "conv" || op == "conv_transpose") {
    const auto function = op == "conv"
                              ? by_dims(s, conv1d, conv2d, conv3d)
                              : by_dims(s, conv_transpose1d, conv_transpose2d, conv_transpose3d);
    return {function(
        s[0], s[1], s.size() > 2 ? s[2] : DTensor(),
        {list_of(s, "stride"), list_of(s, "padding"), list_of(s, "dilation"), s("groups")})};
  }
  if (op == "max_pool" || op == "avg_pool") {
    const auto function = op == "max_pool" ? by_dims(s, max_pool1d, max_pool2d, max_pool3d)
                                           : by_dims(s, avg_pool1d, avg_pool2d, avg_pool3d);
    return {
        function(s[0], list_of(s, "kernel_size"), {list_of(s, "stride"), list_of(s, "padding")})};
  }
  if (op == "adaptive_avg_pool")
    return {by_dims(s, adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)(
        s[0], list_of(s, "output_size"))};
  if (op == "interpolate")
    return {interpolate(s[0], list_of(s, "size"),
                        s("mode") == "nearest" ? Interpolation::nearest : Interpolation::linear)};
  if (op == "pad_with")
    return {pad(s[0], s.dim(), s("before"), s("after"), kPadModes.at(s("mode")))};
  if (op == "batch_norm") return {batch_norm(s[0], s[1], s[2], {s.real("eps")})};
  if (op == "group_norm") return {group_norm(s[0], s("groups"), s[1], s[2], {s.real("eps")})};
  if (op == "complex") return {make_complex(s[0], s[1])};
  if (kParts.contains(op)) return {kParts.at(op)(s[0])};
  if (kTransforms.contains(op)) return {transform(op, s)};
  return {};
}

}  // namespace tessera::conformance
