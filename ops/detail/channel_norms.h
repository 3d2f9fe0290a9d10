#pragma once

#include "tessera/ops/arguments.h"

namespace tessera::detail {

/// Both keep the dims that they are taken over, and are of a compute type.
struct Moments {
  DTensor mean;
  /// It divides by the number of elements.
  DTensor variance;
};

/// Refuses all but a floating [batch, channels, ...], with [channels] for those of `vectors` that
/// are defined.
void check_channels(std::string_view op, const DTensor& x, const std::vector<DTensor>& vectors);
/// Of each channel.
Moments channel_moments(const DTensor& x);
/// (x - mean) / sqrt(variance + eps) * weight + bias. The last two may be undefined.
DTensor normalize_channels(const DTensor& x, const Moments& moments, const DTensor& weight,
                           const DTensor& bias, double eps);

}  // namespace tessera::detail
