#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "tessera/checkpoint/detail/folder_update.h"
#include "tessera/checkpoint/detail/snapshot.h"
#include "tessera/collectives/world.h"

namespace tessera::detail {

/// One rank's part of a save, on a thread that uses neither communicators nor the rank's context.
///
/// Each rank makes its busy file before any thread starts, and removes it when its manifest is
/// written or cannot be; that needs no room on the disk. The first rank commits once all are gone.
class SaveJob {
 public:
  /// Collective. It returns once every rank's thread runs, so that none depends on its rank.
  static std::shared_ptr<SaveJob> start(const World& world, const std::string& dir,
                                        Snapshot snapshot, std::optional<int> keep = {});
  /// Waits for the calling rank's thread, if it has one.
  static void finish_running();

  SaveJob(const World& world, std::string dir, Snapshot snapshot);
  ~SaveJob();

  /// Collective. Throws on all ranks if the save has failed on any.
  void wait();

 private:
  std::string path_of(int rank, RankFile kind) const;
  void run();
  void write_share();
  void await_others();
  void commit();
  void join();

  World world_;
  int rank_;
  int size_;
  std::string dir_;
  Snapshot snapshot_;
  double timeout_;
  int64_t save_ = 0;
  uint64_t id_ = 0;
  /// On the first rank.
  std::unique_ptr<FolderUpdate> update_;
  /// Set to what went wrong in `write_share`, if anything.
  std::promise<std::string> written_;
  std::string failure_;
  bool timed_out_ = false;
  bool reported_ = false;
  std::atomic<bool> cancelled_ = false;
  std::thread thread_;
};

}  // namespace tessera::detail
