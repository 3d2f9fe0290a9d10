#pragma once

#include <bit>
#include <string>

#include "tessera/context_parallel/attention.h"
#include "tessera/dtensor/op_attributes.h"

namespace tessera::detail {

/// The operands that may follow q, k and v, in their order. The bias and the mask are the
/// *matrices*, which have four dims. The last three are those of the gradient: the result as it was
/// computed, its log-sum-exp and its gradient.
enum class Extra : uint8_t { bias, mask, slopes, sinks, documents, key_mask, draw, out, lse, grad };

/// Those that a call has.
class Extras {
 public:
  static constexpr int kKinds = static_cast<int>(Extra::grad) + 1;

  explicit Extras(int64_t bits = 0) : bits_(static_cast<uint32_t>(bits)) {}
  explicit operator int64_t() const { return bits_; }

  void add(Extra extra) { bits_ |= bit(extra); }
  bool has(Extra extra) const { return (bits_ & bit(extra)) != 0; }
  /// Among all operands.
  int position(Extra extra) const { return 3 + std::popcount(bits_ & (bit(extra) - 1)); }
  std::vector<Extra> list() const;

 private:
  static uint32_t bit(Extra extra) { return 1U << static_cast<unsigned>(extra); }

  uint32_t bits_;
};

/// "bias+sinks", or "none".
std::string to_string(Extras extras);

/// The attributes of attention and of its gradient.
struct AttentionSettings {
  AttentionMethod method;
  bool causal;
  /// Zero for none.
  int64_t window;
  int64_t max_gathered_bytes;
  /// Of the result that backward gets, and of the gradients of q, k and v: a half type stays only
  /// on a GPU.
  DType kept_dtype;
  Extras extras;
  /// Those among the bias and the sinks whose gradients follow the three, in the compute type.
  Extras gradients;
  double scale = 1;
  double dropout = 0;
  /// Zero for none.
  double softcap = 0;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("method", method);
    writer.for_rule("causal", causal);
    writer.for_rule("window", window);
    writer.for_rule("max_gathered_bytes", max_gathered_bytes);
    writer.for_rule("kept_dtype", kept_dtype);
    writer.for_rule("extras", extras);
    writer.for_rule("gradients", gradients);
    writer.for_kernel("scale", scale);
    writer.for_kernel("dropout", dropout);
    writer.for_kernel("softcap", softcap);
  }

  /// What a rule sees of them.
  static AttentionSettings of(const Signature& call);

  /// An extra operand of a `Call` or a list. It is undefined if there is none.
  template <class Operands>
  auto find(Extra extra, const Operands& operands) const {
    using Operand = std::decay_t<decltype(operands[0])>;
    return extras.has(extra) ? operands[extras.position(extra)] : Operand();
  }
};

}  // namespace tessera::detail
