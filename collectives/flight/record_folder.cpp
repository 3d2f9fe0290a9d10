#include "tessera/collectives/flight/record_folder.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "tessera/base/detail/format.h"

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;

/// More than any record takes.
constexpr size_t kMostBytes = size_t{1} << 20;

std::string read_start(const fs::path& path, size_t bytes) {
  std::error_code ignored;
  std::ifstream file;
  // Opening a pipe would block.
  if (fs::is_regular_file(path, ignored)) file.open(path, std::ios::binary);
  if (!file.is_open()) fail("{}: it cannot be read", path.string());
  std::string image(bytes, '\0');
  file.read(image.data(), std::ssize(image));
  image.resize(file.gcount());
  return image;
}

std::vector<fs::path> list_records(const std::string& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (entry.path().extension() == flight::kExtension) paths.push_back(entry.path());
  }
  if (error) fail("diagnose: cannot list the folder {}: {}", folder, error.message());
  if (paths.empty()) {
    fail(
        "diagnose: {} holds no *{} files; give the folder that the job named, or its "
        "TESSERA_FLIGHT_DIR",
        folder, flight::kExtension);
  }
  std::ranges::sort(paths);
  return paths;
}

struct RecordedJobs {
  std::map<uint64_t, std::vector<fs::path>> paths;
  std::optional<flight::Header> newest;
};

RecordedJobs list_jobs(const std::string& folder, std::vector<std::string>& notes) {
  RecordedJobs jobs;
  for (const fs::path& path : list_records(folder)) {
    try {
      const auto header =
          read_flight_header(read_start(path, sizeof(flight::Header)), path.string());
      if (!jobs.newest ||
          std::pair(header.began, header.job) > std::pair(jobs.newest->began, jobs.newest->job)) {
        jobs.newest = header;
      }
      jobs.paths[header.job].push_back(path);
    } catch (const Error& error) {
      notes.emplace_back(error.what());
    }
  }
  return jobs;
}

}  // namespace

FlightRecords read_record_folder(const std::string& folder, std::vector<std::string>& notes) {
  const RecordedJobs jobs = list_jobs(folder, notes);
  FlightRecords records;
  for (const auto& [job, paths] : jobs.paths) {
    if (job != jobs.newest->job) {
      const std::string others =
          paths.size() > 1 ? text("and {} more are", paths.size() - 1) : "is";
      notes.push_back(text("{} {} of an earlier job", paths[0].string(), others));
      continue;
    }
    for (const fs::path& path : paths) {
      try {
        records.add(read_start(path, kMostBytes), path.string());
      } catch (const Error& error) {
        notes.emplace_back(error.what());
      }
    }
  }
  if (records.ranks.empty()) fail("diagnose: no record can be read: {}", notes.at(0));
  return records;
}

std::optional<flight::Header> newest_record(const std::string& folder) {
  try {
    std::vector<std::string> ignored;
    return list_jobs(folder, ignored).newest;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace tessera::detail
