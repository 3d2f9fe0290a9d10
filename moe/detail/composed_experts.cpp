#include "tessera/moe/detail/composed_experts.h"

#include "tessera/ops/detail/support.h"
#include "tessera/ops/ops.h"

namespace tessera::detail {
namespace {

DTensor gated_halves(const DTensor& gate_up) {
  const int64_t hidden = gate_up.size(-1) / 2;
  return swiglu(narrow(gate_up, -1, 0, hidden), narrow(gate_up, -1, hidden, hidden));
}

/// [sequences, experts, capacity, width], and a vector that is cut like the experts.
Rule slots_rule(const Signature& call) {
  Rule rule;
  const Rule::Term term = rule.free(call.shapes[0]);
  return rule.operand(term).operand({term[1]}).pin(1).result(term, call.dtypes[0]);
}

const BuiltIn<> kToExperts({
    .name = "move_to_experts",
    .rule = slots_rule,
    .kernel = [](const Call& call, NoAttributes) { return call[0]; },
    .gradient = pass_gradient,
    .uses = uses_nothing(),
});

/// For `x`, [sequences, rows, width], the rows at `index`, [sequences, count].
DTensor rows_at(const DTensor& x, const DTensor& index) {
  return gather(x, 1, expand(unsqueeze(index, 2), {index.size(0), index.size(1), x.size(2)}));
}

}  // namespace

DTensor experts_by_sorting(const ExpertOperands& in) {
  const int64_t k = in.chosen.size(-1);
  const DTensor tokens = flatten(unsqueeze(in.x, 0), 0, -2);
  const DTensor picks = flatten(as_type(in.chosen, DType::int64));
  // A pick of no expert goes to the first, as a row of zeros.
  const DTensor experts = maximum(picks, 0);
  const DTensor order = argsort(experts, 0);
  const DTensor token_of_row = floor_divide(order, k);
  const DTensor is_real = unsqueeze(index_select(picks, 0, order) >= 0, 1);
  const DTensor sizes = index_add(zeros_like(like(in.down, 0), {.dtype = DType::int64}), 0, experts,
                                  ones_like(experts));
  const auto through = [&](const DTensor& x, const DTensor& matrices) {
    return grouped_matmul(x, transpose(matrices, 1, 2), sizes);
  };
  const DTensor rows = where(is_real, index_select(tokens, 0, token_of_row), 0);
  const DTensor factors =
      where(is_real, unsqueeze(index_select(flatten(in.weights), 0, order), 1), 0);
  const DTensor answers = through(gated_halves(through(rows, in.gate_up)), in.down) * factors;
  return reshape(index_add(zeros_like(tokens), 0, token_of_row, as_type(answers, in.x.dtype())),
                 in.x.shape());
}

// Each sequence has `capacity` slots for each expert. With a capacity of 2, the picks 1, 0, 1, 1
// get the slots 2, 0, 3 and none. Counting within a sequence is what makes the drops the same on
// every mesh and in every division into micro-batches, and the exchange one of fixed sizes.
DTensor experts_with_capacity(const ExpertOperands& in, const DTensor& is_chosen,
                              int64_t capacity) {
  const auto as_sequences = [](const DTensor& x) { return flatten(unsqueeze(x, 0), 0, -3); };
  const DTensor x = as_sequences(in.x);
  const DTensor chosen = as_sequences(in.chosen);
  const int64_t experts = in.down.size(0);
  const int64_t slots = experts * capacity;
  const DTensor place =
      gather(cumsum(as_sequences(is_chosen), 1), 2, maximum(chosen, 0)) - int64_t{1};
  const DTensor is_kept = (chosen >= 0) & (place < capacity);
  const DTensor slot = chosen * capacity + place;

  // Dropped picks go to one more slot. An empty slot gets the first token, and is never read.
  const DTensor no_tokens =
      expand(zeros_like(unsqueeze(like(x, 0), 1), {.dtype = DType::int64}), {x.size(0), slots + 1});
  const DTensor token = expand(along(arange_like(chosen, 1), 1, 3), chosen.shape());
  const DTensor token_of_slot =
      narrow(scatter_add(no_tokens, 1, flatten(where(is_kept, slot, slots), 1), flatten(token, 1)),
             1, 0, slots);
  const DTensor filled = unflatten(rows_at(x, token_of_slot), 1, {experts, capacity});

  const auto through = [&](const DTensor& rows, const DTensor& matrices) {
    return einsum("beci,eoi->beco", {rows, as_type(matrices, x.dtype())});
  };
  const DTensor moved = kToExperts({filled, like(in.gate_up, 0)});
  const DTensor answers = flatten(
      laid_out_like("experts", through(gated_halves(through(moved, in.gate_up)), in.down), filled),
      1, 2);
  const DTensor picked = unflatten(rows_at(answers, flatten(where(is_kept, slot, 0), 1)), 1,
                                   {x.size(1), chosen.size(2)});
  const DTensor weighted =
      where(unsqueeze(is_kept, 3), picked, 0) * unsqueeze(as_sequences(in.weights), 3);
  return reshape(as_type(sum(weighted, 2), x.dtype()), in.x.shape());
}

}  // namespace tessera::detail
