#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace tessera::detail {

/// A deadline for calls that have none: a thread that calls `alarm` once it has not been reassured
/// for `seconds`, not counting time for which the process was suspended.
class Watchdog {
 public:
  Watchdog(double seconds, std::function<void()> alarm);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  void reassure() { silent_rounds_ = 0; }

 private:
  std::atomic<int64_t> silent_rounds_ = 0;
  std::mutex mutex_;
  std::condition_variable relief_;
  bool relieved_ = false;
  std::thread thread_;
};

}  // namespace tessera::detail
