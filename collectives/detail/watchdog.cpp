#include "tessera/collectives/detail/watchdog.h"

#include <chrono>

namespace tessera::detail {

Watchdog::Watchdog(double seconds, std::function<void()> alarm)
    : thread_([this, seconds, alarm = std::move(alarm)] {
        constexpr std::chrono::duration<double> kRound(0.25);
        std::unique_lock lock(mutex_);
        while (!relief_.wait_for(lock, kRound, [this] { return relieved_; })) {
          if (static_cast<double>(++silent_rounds_) * kRound.count() > seconds) return alarm();
        }
      }) {}

Watchdog::~Watchdog() {
  std::unique_lock lock(mutex_);
  relieved_ = true;
  lock.unlock();
  relief_.notify_one();
  thread_.join();
}

}  // namespace tessera::detail
