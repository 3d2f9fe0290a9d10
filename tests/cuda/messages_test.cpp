// Orders of sends, receives and waits that work on the CPU must work on cuda.

#include "tessera/tessera.h"

#include "tests/cuda/support.h"
#include "tests/support/dice.h"

namespace tessera::testing {
namespace {

/// Such a send is not done before its receive has started, and goes over NCCL.
constexpr int64_t kLarge = 3001;

Tensor message(int64_t count, int value) {
  return Tensor::full({count}, value, DType::int32, Device::cuda);
}

Work receive(const Communicator& group, int64_t count, int from) {
  return group.receive({count}, DType::int32, from, Device::cuda);
}

int last_of(const Tensor& x) { return x.narrow(0, x.numel() - 1, 1).item<int32_t>(); }

RANKS_TEST("a token goes round a ring on cuda from any rank") {
  on_ranks({2, 3, 4}, [](World& world) {
    const Communicator all = world.communicator();
    const int next = (all.rank() + 1) % all.size();
    const int before = (all.rank() + all.size() - 1) % all.size();
    for (int first = all.size() - 1; first >= 0; --first) {
      const int64_t count = first == 0 ? 4 : kLarge;
      if (all.rank() != first) {
        all.send(receive(all, count, before).wait(), next).wait();
        continue;
      }
      Work back = receive(all, count, before);
      Work sent = all.send(message(count, 7 + first), next);
      CHECK_EQ(last_of(back.wait()), 7 + first);
      sent.wait();
    }
  });
}

RANKS_TEST("on cuda, small sends can be waited for before anyone receives") {
  on_ranks({2, 3}, [](World& world) {
    const Communicator all = world.communicator();
    const int to = (all.rank() + all.size() - 1) % all.size();
    for (int i = 0; i < 3; ++i) all.send(message(5, i), to).wait();
    CHECK_EQ(last_of(all.all_reduce(message(1, 1)).wait()), all.size());
    all.barrier().wait();
    for (int i = 0; i < 3; ++i)
      CHECK_EQ(last_of(receive(all, 5, (all.rank() + 1) % all.size()).wait()), i);
  });
}

RANKS_TEST("sends on cuda arrive although their rank has gone on to collectives") {
  on_ranks({2, 3}, [](World& world) {
    const Communicator all = world.communicator();
    for (int i = 0; i < 3; ++i) {
      if (all.rank() == 0) (void)all.send(message(kLarge, i), 1);
      if (all.rank() == 1) CHECK_EQ(last_of(receive(all, kLarge, 0).wait()), i);
    }
    (void)all.all_reduce(message(1, 1));
    CHECK_EQ(last_of(message(1, 4)), 4);
    Work second = all.all_reduce(message(1, 2));
    CHECK_EQ(last_of(second.wait()), 2 * all.size());
  });
}

RANKS_TEST("on cuda, receives can be posted long before what they depend on is sent") {
  on_ranks({2, 3}, [](World& world) {
    const Communicator all = world.communicator();
    if (all.rank() == 1) {
      for (int i = 0; i < 3; ++i) all.send(receive(all, kLarge, 0).wait(), 0).wait();
    } else if (all.rank() == 0) {
      std::vector<Work> answers;
      while (answers.size() < 3) answers.push_back(receive(all, kLarge, 1));
      for (int i = 0; i < 3; ++i) {
        all.send(message(kLarge, i), 1).wait();
        CHECK_EQ(last_of(answers[i].wait()), i);
      }
    }
  });
}

// All ranks draw one history of transfers. Each end posts a transfer some time before its turn, and
// waits for it some time after, which cannot deadlock on the CPU.
RANKS_TEST("drawn orders of messages on cuda end and deliver") {
  on_ranks({3, 4}, [](World& world) {
    const Communicator all = world.communicator();
    for (int seed = 0; seed < seed_count(6); ++seed) {
      INFO("seed ", seed);
      Dice history(seed);
      Dice own(100 * seed + all.rank());
      struct Transfer {
        int from;
        int to;
        int64_t count;
        int value;
        Work work = Work();
      };
      std::vector<Transfer> mine;
      for (int i = 0; i < 24; ++i) {
        const int from = history.below(all.size());
        const int to = (from + 1 + history.below(all.size() - 1)) % all.size();
        const int64_t count = history.one_in(4) ? 3 : kLarge;
        if (from == all.rank() || to == all.rank()) mine.push_back({from, to, count, i});
      }
      size_t posted = 0;
      for (size_t awaited = 0; awaited < mine.size(); ++awaited) {
        for (; posted < mine.size() && (posted <= awaited || !own.one_in(3)); ++posted) {
          Transfer& t = mine[posted];
          t.work = t.to == all.rank() ? receive(all, t.count, t.from)
                                      : all.send(message(t.count, t.value), t.to);
        }
        const Tensor arrived = mine[awaited].work.wait();
        if (arrived.defined() && own.one_in(2)) CHECK_EQ(last_of(arrived), mine[awaited].value);
      }
      for (Transfer& t : mine) {
        if (t.to == all.rank()) CHECK_EQ(last_of(t.work.wait()), t.value);
      }
    }
  });
}

}  // namespace
}  // namespace tessera::testing
