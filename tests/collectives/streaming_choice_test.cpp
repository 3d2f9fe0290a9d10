#include "tessera/collectives/shared_memory/streaming_choice.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using detail::StreamingChoice;

TEST_CASE("the outbox is written in the quicker way, also after the cores have moved") {
  StreamingChoice choice;
  for (const bool streaming_is_quicker : {false, true, true, false}) {
    int in_slower_way = 0;
    for (int i = 0; i < StreamingChoice::kPeriod; ++i) {
      const bool is_quick = choice.streams() == streaming_is_quicker;
      in_slower_way += is_quick ? 0 : 1;
      // The quicker way gets the longer writes and all interruptions, which must not count.
      const int64_t bytes = is_quick ? 4000 : 1000;
      const double interruption = is_quick && i % 3 == 0 ? 1e6 : 0;
      choice.record_write(bytes, static_cast<double>(bytes) * (is_quick ? 1 : 1.2) + interruption);
    }
    CHECK(in_slower_way == StreamingChoice::kTrial);
  }
}

}  // namespace
}  // namespace tessera::testing
