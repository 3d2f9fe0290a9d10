#include "tessera/checkpoint/detail/agreement.h"

#include <algorithm>
#include <cstring>

#include "tessera/base/detail/format.h"

namespace tessera::detail {

std::string failure_of(const std::function<void()>& step) {
  try {
    step();
  } catch (const Error& error) {
    return error.what();
  } catch (const std::exception& error) {
    return text("checkpoint: {}", error.what());
  }
  return {};
}

void on_every_rank(const World& world, const std::function<void()>& step) {
  const std::string failure = first_text(world, failure_of(step));
  if (!failure.empty()) throw Error(failure);
}

std::string first_text(const World& world, const std::string& own) {
  const Tensor rank = Tensor::full({1}, own.empty() ? world.size() : world.rank(), DType::int64);
  const int lowest = world.communicator().all_reduce(rank, ReduceOp::min).wait().item<int32_t>();
  return lowest < world.size() ? broadcast_text(world, own, lowest) : "";
}

std::string broadcast_text(const World& world, const std::string& text, int root) {
  const Communicator all = world.communicator();
  const auto size =
      all.broadcast(Tensor::from<int64_t>({std::ssize(text)}), root).wait().item<int64_t>();
  std::vector<uint8_t> bytes(text.begin(), text.end());
  bytes.resize(size);
  bytes = all.broadcast(Tensor::from(bytes), root).wait().to_vector<uint8_t>();
  return {bytes.begin(), bytes.end()};
}

void reduce_over_world(const World& world, void* numbers, size_t count, ReduceOp op) {
  if (count == 0) return;
  Tensor own = Tensor::empty({static_cast<int64_t>(count)}, DType::int64);
  std::memcpy(own.mutable_bytes(), numbers, own.nbytes());
  const Tensor all = world.communicator().all_reduce(own, op).wait();
  std::memcpy(numbers, all.bytes(), all.nbytes());
}

void require_same(const World& world, std::string_view op, const std::vector<std::string>& lines) {
  std::string own;
  for (const std::string& line : lines) own += line + "\n";
  const std::string first = broadcast_text(world, own, 0);
  on_every_rank(world, [&] {
    if (own == first) return;
    const size_t differs = std::ranges::mismatch(own, first).in1 - own.begin();
    const size_t start = own.substr(0, differs).rfind('\n') + 1;
    const auto line_in = [&](const std::string& all) {
      return start == all.size() ? "nothing more"
                                 : all.substr(start, all.find('\n', start) - start);
    };
    fail("{}: rank {} has {} where rank 0 has {}; all ranks must pass the same", op, world.rank(),
         line_in(own), line_in(first));
  });
}

}  // namespace tessera::detail
