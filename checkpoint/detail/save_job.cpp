#include "tessera/checkpoint/detail/save_job.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <mutex>

#include <fcntl.h>
#include <unistd.h>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/agreement.h"
#include "tessera/collectives/detail/job_settings.h"
#include "tessera/collectives/detail/wait_clock.h"
#include "tessera/collectives/flight/store.h"

namespace tessera::detail {
namespace {

struct RunningSave {
  std::weak_ptr<SaveJob> job;
};

void make_empty_file(const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) {
    const int error = errno;
    fail("{}: cannot write the file: {}{}", path, std::generic_category().message(error),
         error == ENOENT ? "; all ranks must share the folder" : "");
  }
  ::close(descriptor);
}

/// Thousands of simulated ranks share a process and its limit on open files, so they take turns.
std::mutex& turn_to_write(int rank) {
  static std::array<std::mutex, 64> turns;
  return turns[rank % turns.size()];
}

}  // namespace

std::shared_ptr<SaveJob> SaveJob::start(const World& world, const std::string& dir,
                                        Snapshot snapshot, std::optional<int> keep) {
  std::shared_ptr<SaveJob> job;
  on_every_rank(world, [&] {
    job = std::make_shared<SaveJob>(world, dir, std::move(snapshot));
    if (world.rank() == 0) job->update_ = std::make_unique<FolderUpdate>(dir, keep);
  });
  std::vector<int64_t> numbers = {0, 0};
  if (job->update_) numbers = {job->update_->save(), static_cast<int64_t>(draw_job_id())};
  numbers = world.communicator().broadcast(Tensor::from(numbers), 0).wait().to_vector<int64_t>();
  job->save_ = numbers[0];
  job->id_ = numbers[1];
  on_every_rank(world, [&] { make_empty_file(job->path_of(world.rank(), RankFile::busy)); });
  try {
    on_every_rank(world, [&] { job->thread_ = std::thread(&SaveJob::run, job.get()); });
  } catch (...) {
    job->cancelled_ = job->reported_ = true;
    throw;
  }
  RankContext::current().state<RunningSave>().job = job;
  return job;
}

void SaveJob::finish_running() {
  if (const auto job = RankContext::current().state<RunningSave>().job.lock()) job->join();
}

SaveJob::SaveJob(const World& world, std::string dir, Snapshot snapshot)
    : world_(world),
      rank_(world.rank()),
      size_(world.size()),
      dir_(std::move(dir)),
      snapshot_(std::move(snapshot)),
      timeout_(timeout_seconds()) {}

SaveJob::~SaveJob() {
  join();
  if (!reported_ && !failure_.empty()) {
    std::fprintf(stderr, "tessera: a save that nobody waited for failed: %s\n", failure_.c_str());
  }
}

void SaveJob::wait() {
  reported_ = true;
  try {
    on_every_rank(world_, [&] {
      const std::string failure = written_.get_future().get();
      if (!failure.empty()) throw Error(failure);
    });
  } catch (const Error&) {
    cancelled_ = true;
    // Giving up clears the folder, so then it is the cause of the slow ranks' failures.
    on_every_rank(world_, [&] {
      join();
      if (timed_out_) throw Error(failure_);
    });
    throw;
  } catch (...) {
    cancelled_ = true;
    throw;
  }
  on_every_rank(world_, [&] {
    join();
    if (!failure_.empty()) throw Error(failure_);
  });
}

void SaveJob::join() {
  if (thread_.joinable()) thread_.join();
}

std::string SaveJob::path_of(int rank, RankFile kind) const {
  return path_in(dir_, rank_file(save_, rank, kind));
}

void SaveJob::run() {
  failure_ = failure_of([&] { write_share(); });
  snapshot_ = {};
  ::unlink(path_of(rank_, RankFile::busy).c_str());
  written_.set_value(failure_);
  if (!update_) return;
  const std::string failure = failure_of([&] {
    // Even after a failure, so that nobody writes while the files are removed.
    await_others();
    if (failure_.empty()) commit();
  });
  if (failure_.empty()) failure_ = failure;
  update_.reset();
}

void SaveJob::write_share() {
  const std::lock_guard turn(turn_to_write(rank_));
  if (!snapshot_.pieces.empty()) {
    write_data_file(path_of(rank_, RankFile::data), id_, rank_, snapshot_.tensor_count,
                    snapshot_.pieces);
    sync_folder(path_in(dir_, data_folder(save_)));
  }
  write_index(path_of(rank_, RankFile::manifest), snapshot_.manifest);
}

void SaveJob::await_others() {
  WaitClock clock;
  for (int rank = 1; rank < size_; ++rank) {
    while (::access(path_of(rank, RankFile::busy).c_str(), F_OK) == 0) {
      const double waited = clock.look();
      if (cancelled_) fail("{}: the save was given up", dir_);
      if (waited > timeout_) {
        timed_out_ = true;
        fail("{}: gave up after {} s of waiting for rank {} to write; TESSERA_TIMEOUT sets that",
             dir_, timeout_, rank);
      }
      std::this_thread::sleep_for(
          std::chrono::duration<double>(std::clamp(waited / 8, 2e-4, 0.05)));
    }
  }
}

void SaveJob::commit() {
  Index index;
  index.save = save_;
  index.id = id_;
  index.keep = update_->keep();
  for (int rank = 0; rank < size_; ++rank) {
    const std::string path = path_of(rank, RankFile::manifest);
    if (::access(path.c_str(), F_OK) != 0) fail("{}: rank {} could not write its part", dir_, rank);
    Index manifest = read_index(path);
    index.tensors.merge(manifest.tensors);
    index.values.merge(manifest.values);
    index.generators.push_back(manifest.generators.front());
  }
  if (std::ranges::count(index.generators, index.generators.front()) == size_) {
    index.generators.resize(1);
  }
  write_index(path_of(0, RankFile::index), index);
  update_->commit();
}

}  // namespace tessera::detail
