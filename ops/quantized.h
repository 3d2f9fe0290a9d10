#pragma once

#include "tessera/ops/arguments.h"

namespace tessera {

/// A matrix of 8-bit integers, with a scale for each 32 elements of a row. It takes 8.5 bits an
/// element. Groups go by global indices, so its values are the same on every mesh.
struct QuantizedMatrix {
  /// uint8: each integer plus 128. They are cut like the matrix.
  DTensor codes;
  /// bfloat16, [rows, groups]. A rank has all the scales of its rows.
  DTensor scales;
};

/// Rounds each element to a multiple of its scale, which is about a 127th of the group's largest.
QuantizedMatrix quantize(const DTensor& matrix);
/// As float32.
DTensor dequantize(const QuantizedMatrix& matrix);

/// `linear` and `embedding`, which never widen more than a part of the matrix. The first gives the
/// dtype of `x`, which is float32 or a half type, and the second float32.
DTensor quantized_linear(const DTensor& x, const QuantizedMatrix& weight, const DTensor& bias = {});
DTensor quantized_embedding(const DTensor& indices, const QuantizedMatrix& weight);

}  // namespace tessera
