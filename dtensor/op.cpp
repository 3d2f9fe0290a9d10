// The list of all ops.

#include "tessera/dtensor/op.h"

#include <mutex>

namespace tessera {
namespace {

// Both are constant-initialised, so they are ready for the first static op.
constinit std::mutex list_mutex;
constinit Op* first_op = nullptr;

}  // namespace

Op::Op(std::string_view name, RuleFunction rule) noexcept : name_(name), rule_(rule) {
  const std::lock_guard lock(list_mutex);
  next_ = std::exchange(first_op, this);
}

Op::~Op() {
  const std::lock_guard lock(list_mutex);
  Op** link = &first_op;
  while (*link != this) link = &(*link)->next_;
  *link = next_;
}

std::vector<const Op*> Op::all() {
  const std::lock_guard lock(list_mutex);
  std::vector<const Op*> ops;
  for (const Op* op = first_op; op != nullptr; op = op->next_) ops.push_back(op);
  std::ranges::sort(ops, [](const Op* a, const Op* b) { return a->name() < b->name(); });
  return ops;
}

}  // namespace tessera
