#include "tessera/collectives/shared_memory/streaming_choice.h"

#include <algorithm>

namespace tessera::detail {

void StreamingChoice::record_write(int64_t bytes, double seconds) {
  if (writes_ < 2 * kTrial)
    seconds_per_byte_[writes_ / kTrial][writes_ % kTrial] = seconds / static_cast<double>(bytes);
  writes_ = (writes_ + 1) % kPeriod;
  if (writes_ != 2 * kTrial) return;
  // Medians leave out interruptions, and the first writes, which find the other way's lines.
  for (auto& times : seconds_per_byte_) std::ranges::sort(times);
  streaming_won_ = seconds_per_byte_[1][kTrial / 2] < seconds_per_byte_[0][kTrial / 2];
}

}  // namespace tessera::detail
