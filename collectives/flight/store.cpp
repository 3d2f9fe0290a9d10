#include "tessera/collectives/flight/store.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <random>

#include <range/v3/view/zip.hpp>
#include <sys/stat.h>

#include "tessera/base/detail/format.h"

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;

std::string temporary_folder(uint64_t job) {
  const char* set = std::getenv("TMPDIR");
  const fs::path parent = set != nullptr && *set != '\0' ? set : "/tmp";
  return (parent / text("tessera-flight-{:016x}", job)).string();
}

/// A job that a scheduler starts again must not wipe out the evidence at once.
void make_room(const fs::path& folder, const std::string& name) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (!error && fs::exists(folder / name, error)) {
    fs::create_directories(folder / "previous", error);
    if (!error) fs::rename(folder / name, folder / "previous" / name, error);
  }
  if (error) {
    fail("TESSERA_FLIGHT_DIR: cannot write in {}: {}; name a folder that can be written",
         folder.string(), error.message());
  }
}

}  // namespace

uint64_t draw_job_id() {
  std::random_device entropy;
  return uint64_t{entropy()} << 32 | entropy();
}

FlightStore::FlightStore(uint64_t job, int first, int count, int world_size,
                         const std::string& folder)
    : first_(first),
      folder_(folder.empty() ? temporary_folder(job) : folder),
      hint_(text("the flight records are in {}, for tessera-diagnose", folder_)) {
  for (int rank = first; rank < first + count; ++rank) {
    const std::string name = flight_file_name(rank);
    const std::string path = folder_ + "/" + name;
    if (folder.empty()) {
      logs_.emplace_back(job, rank, world_size);
      paths_.push_back(path);
    } else {
      make_room(folder, name);
      logs_.emplace_back(job, rank, world_size, path);
    }
  }
}

bool FlightStore::is_used() const {
  return std::ranges::any_of(logs_, [](const FlightLog& log) { return log.is_used(); });
}

void FlightStore::end_all(flight::Ending ending, int signal) {
  for (FlightLog& log : logs_) log.end(ending, {}, signal);
}

void FlightStore::note_outlived_signal(int signal) {
  for (FlightLog& log : logs_) log.note_outlived_signal(signal);
}

FlightStore::Saved FlightStore::save() const {
  Saved saved{.is_whole = true,
              .made_folder = !paths_.empty() && mkdir(folder_.c_str(), 0700) == 0};
  // The job is ending with a message of its own, which a failure here must not bury.
  for (const auto& [log, path] : ranges::views::zip(logs_, paths_)) {
    if (!log.write_to(path.c_str())) saved.is_whole = false;
  }
  return saved;
}

std::string FlightStore::save_and_describe() const {
  if (save().is_whole) return hint_;
  return text("the flight records could not be written to {}; set TMPDIR or TESSERA_FLIGHT_DIR",
              folder_);
}

}  // namespace tessera::detail
