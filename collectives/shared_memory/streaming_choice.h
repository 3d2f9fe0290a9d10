#pragma once

#include <array>
#include <cstdint>

namespace tessera::detail {

/// Whether to write large pieces into the outbox past the caches. Cores that share a cache hand
/// them over sooner through it, and cores on different dies sooner by way of memory. A virtual
/// machine hides where its cores are, and moves them, so both ways are timed now and then. The
/// writer's own time is enough, since it must take each line back from its last reader.
class StreamingChoice {
 public:
  /// Of each `kPeriod` writes, the first `kTrial` go through the caches and the next past them.
  static constexpr int kTrial = 16;
  static constexpr int kPeriod = 512;

  /// For the next write.
  bool streams() const { return writes_ < 2 * kTrial ? writes_ >= kTrial : streaming_won_; }
  void record_write(int64_t bytes, double seconds);

 private:
  int writes_ = 0;
  bool streaming_won_ = false;
  std::array<std::array<double, kTrial>, 2> seconds_per_byte_ = {};
};

}  // namespace tessera::detail
