#include "tools/run/restart_policy.h"

#include <algorithm>
#include <utility>

#include "tessera/base/detail/format.h"

namespace tessera::run {
namespace {

using detail::text;
using Kind = JobEnd::Kind;

/// In seconds, unless the first is longer.
constexpr double kLongestPause = 60;
/// A job that counts no steps is taken to have got further if it has run so many seconds.
constexpr double kHealthyRun = 600;

/// Without the rank that happened to meet it first.
std::string refusal_in(const JobEnd& end) { return end.cause.substr(end.cause.find(':') + 1); }

}  // namespace

// A mesh such as dp=-1,tp=2 is refused on 7 ranks, and runs on 6. If the next number is refused in
// the same words, the number is not the cause.
bool RestartPolicy::may_suit_fewer(const JobEnd& end) const {
  return refusal_in(end) != last_refusal_;
}

RestartPolicy::Decision RestartPolicy::after(const JobEnd& end, double seconds) {
  const bool is_refused = end.kind == Kind::refused;
  // One that has run for long has started, even if its records lie on other hosts.
  const bool blames_ranks = (end.kind == Kind::not_started && seconds < kHealthyRun) ||
                            (is_refused && may_suit_fewer(end));
  last_refusal_ = is_refused ? refusal_in(end) : "";
  if (blames_ranks && ranks_ > options_.least_ranks) {
    --ranks_;
    return {true, 0, text("trying {} rank{}", ranks_, ranks_ == 1 ? "" : "s")};
  }
  // A job that has run on more ranks may get them back.
  if (is_refused && !(blames_ranks && furthest_step_ >= 0)) {
    return {false, 0, "giving up, since the same input would be refused again"};
  }
  if (!end.place.empty() && !places_.insert(end.place).second) {
    return {false, 0, text("giving up, since it has failed twice {}", end.place)};
  }
  if (restarts_ == options_.max_restarts) {
    return {false, 0,
            text("giving up after {} restart{}; --max-restarts sets that", restarts_,
                 restarts_ == 1 ? "" : "s")};
  }
  return restart(end, seconds);
}

RestartPolicy::Decision RestartPolicy::restart(const JobEnd& end, double seconds) {
  if (end.steps > furthest_step_ || (end.steps < 0 && seconds > kHealthyRun)) {
    pause_ = options_.first_pause;
  }
  furthest_step_ = std::max(furthest_step_, end.steps);
  const double pause =
      std::exchange(pause_, std::min(2 * pause_, std::max(kLongestPause, options_.first_pause)));
  ranks_ = options_.most_ranks;
  last_refusal_.clear();
  return {true, pause,
          text("restart {} of {} in {:g} s", ++restarts_, options_.max_restarts, pause)};
}

}  // namespace tessera::run
