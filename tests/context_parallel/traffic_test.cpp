#include <algorithm>

#include "tessera/tessera.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using enum AttentionMethod;

/// The bytes of one key and its value in these tests.
constexpr int64_t kKeyBytes = int64_t{2} * 8 * 4;

/// How many keys each of four ranks receives for 40 tokens in chunks.
std::vector<int64_t> keys_received(
    const std::function<AttentionOptions(const DeviceMesh&)>& options) {
  return simulate(4, [&](World& world) {
    const DeviceMesh mesh(world, {4});
    const DTensor x = randn({1, 1, 40, 8}, mesh, {Shard(2)});
    const AttentionOptions given = options(mesh);
    const Trace trace;
    attention(x, x, x, given);
    return trace.received_bytes() / kKeyBytes;
  });
}

std::vector<std::string> collectives_of(const DTensor& q, const DTensor& k,
                                        const AttentionOptions& options) {
  const Trace trace;
  attention(q, k, k, options);
  std::vector<std::string> names = trace.collective_names();
  std::ranges::sort(names);
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

using Names = std::vector<std::string>;
using Counts = std::vector<int64_t>;

TEST_CASE("the ring sends a rank only the keys that it sees") {
  using Mesh = const DeviceMesh&;
  CHECK(keys_received([](Mesh) { return AttentionOptions{.method = ring}; }) ==
        Counts{30, 30, 30, 30});
  CHECK(keys_received([](Mesh) { return AttentionOptions{.causal = true, .method = ring}; }) ==
        Counts{0, 10, 20, 30});
  CHECK(keys_received([](Mesh) {
          return AttentionOptions{.causal = true, .window = 4, .method = ring};
        }) == Counts{0, 3, 3, 3});
  CHECK(keys_received([](Mesh mesh) {
          return AttentionOptions{.causal = true,
                                  .documents = unsqueeze(floor_divide(arange(40, mesh), 25), 0),
                                  .method = ring};
        }) == Counts{0, 10, 20, 5});
  CHECK(keys_received([](Mesh mesh) {
          return AttentionOptions{.key_mask = unsqueeze(arange(40, mesh) < 15, 0), .method = ring};
        }) == Counts{5, 10, 15, 15});
}

TEST_CASE("each method uses its own collectives") {
  simulate(4, [](World& world) {
    const DeviceMesh mesh(world, {{"outer", 2}, {"inner", 2}});
    const DTensor x = randn({1, 6, 21, 8}, mesh, {Shard(2, Split::zigzag()), Shard(2)});
    CHECK(collectives_of(x, x, {.method = ring}) == Names{"receive", "send"});
    CHECK(collectives_of(x, x, {.method = all_gather}) == Names{"all_gather"});
    CHECK(collectives_of(x, x, {.method = ulysses}) == Names{"all_to_all"});
    CHECK(collectives_of(x, x, {.method = gather_queries}) == Names{"all_gather", "all_reduce"});
    const Trace trace;
    CHECK(attention(x, x, x, {.method = ulysses_in_ring}).layout() == x.layout());
    for (const Trace::Collective& collective : trace.collectives()) {
      CHECK(collective.ranks == mesh[collective.name == "all_to_all" ? "inner" : "outer"].ranks());
    }
    CHECK(trace.collectives().size() == 8);
  });
}

TEST_CASE("decoding over a cache that is cut by sequence moves nothing of the cache") {
  simulate(4, [](World& world) {
    const DeviceMesh mesh(world, {4});
    for (const Placement& placement : Placements{Replicate(), Shard(2), Shard(1)}) {
      const DTensor q = randn({1, 4, 1, 8}, mesh, {placement});
      const auto bytes_for = [&](int64_t length) {
        const DTensor cache = narrow(randn({1, 2, 8192, 8}, mesh, {Shard(2)}), 2, 0, length);
        const Trace trace;
        attention(q, cache, cache, {.causal = true});
        return trace.received_bytes();
      };
      CHECK(bytes_for(8000) < 512);
      CHECK(bytes_for(5000) == bytes_for(8000));
    }
  });
}

TEST_CASE("the automatic choice follows the cost model and the memory limit") {
  simulate(8, [](World& world) {
    const DeviceMesh mesh(world, {8}, {.device = Device::meta});
    const auto sequence = [&](int64_t heads, int64_t length, const Split& split) {
      return zeros({1, heads, length, 64}, mesh, {Shard(2, split)});
    };
    const DTensor brief = sequence(1, 64, Split::zigzag());
    CHECK(collectives_of(brief, brief, {}) == Names{"all_gather"});
    CHECK(collectives_of(brief, brief, {.max_gathered_bytes = 0}) == Names{"receive", "send"});
    const DTensor balanced = sequence(8, 32768, Split::zigzag());
    CHECK(collectives_of(balanced, balanced, {.causal = true}) == Names{"receive", "send"});
    // In chunks the last rank would do nearly twice its share of a causal mask.
    const DTensor lopsided = sequence(8, 32768, Split::chunks());
    CHECK(collectives_of(lopsided, lopsided, {.causal = true}) == Names{"all_to_all"});
    CHECK(explain([&] {
            attention(lopsided, lopsided, lopsided, {.causal = true});
          }).find("* ulysses") != std::string::npos);
  });
}

TEST_CASE("in a ring a rank's peak memory follows its own share") {
  const auto peak = [](int ranks) {
    const std::vector<int64_t> peaks = simulate(ranks, [&](World& world) {
      const DeviceMesh mesh(world, {ranks});
      const DTensor x =
          randn({1, 1, int64_t{64} * ranks, 32}, mesh, {Shard(2, Split::zigzag())}).requires_grad();
      backward(sum(attention(x, x, x, {.causal = true, .method = ring})));
      return memory_stats().peak_bytes;
    });
    return *std::ranges::max_element(peaks);
  };
  CHECK(peak(32) == peak(8));
}

}  // namespace
}  // namespace tessera::testing
