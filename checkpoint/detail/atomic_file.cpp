#include "tessera/checkpoint/detail/atomic_file.h"

#include <cerrno>
#include <filesystem>
#include <random>
#include <system_error>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tessera/base/detail/format.h"

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTemporaryStart = ".tessera-";

/// The links in /dev and /proc stand for open files, and are the system's own.
bool is_stream(const fs::path& path) {
  std::error_code ignored;
  const fs::file_status status = fs::symlink_status(path, ignored);
  if (!fs::is_symlink(status)) return fs::is_character_file(status) || fs::is_fifo(status);
  const fs::path folder = fs::canonical(path.parent_path(), ignored);
  return folder == "/dev" || folder.string().starts_with("/proc/");
}

}  // namespace

AtomicFile::AtomicFile(std::string path) : path_(std::move(path)) {
  if (is_stream(path_)) {
    // Without O_NONBLOCK, opening a pipe would wait for a reader.
    descriptor_ = ::open(path_.c_str(), O_WRONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor_ < 0) fail_to_write();
    ::fcntl(descriptor_, F_SETFL, O_APPEND);
    return;
  }
  struct stat old {};
  const bool replaces = ::stat(path_.c_str(), &old) == 0;
  if (replaces && !S_ISREG(old.st_mode)) {
    fail("{}: cannot write the file: the path names something other than a regular file", path_);
  }
  temporary_ = (fs::path(path_).parent_path() / temporary_name(".tmp")).string();
  descriptor_ = ::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail_to_write();
  // A private file stays private.
  if (replaces) ::fchmod(descriptor_, (old.st_mode & 0666) | S_IRUSR | S_IWUSR);
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void AtomicFile::write(const void* data, int64_t count) {
  for (int64_t done = 0; done < count;) {
    const ssize_t put = ::write(descriptor_, static_cast<const char*>(data) + done, count - done);
    if (put >= 0) {
      done += put;
    } else if (errno != EINTR) {
      fail_to_write();
    }
  }
}

void AtomicFile::commit() {
  if (temporary_.empty()) return;
  // The data must be on the disk before the name is, or a power cut could leave an empty file.
  if (::fsync(descriptor_) != 0 || ::close(std::exchange(descriptor_, -1)) != 0 ||
      ::rename(temporary_.c_str(), path_.c_str()) != 0) {
    fail_to_write();
  }
  temporary_.clear();
}

void AtomicFile::fail_to_write() const {
  fail("{}: cannot write the file: {}", path_, std::generic_category().message(errno));
}

void write_atomically(const std::string& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes.data(), std::ssize(bytes));
  file.commit();
}

std::string temporary_name(std::string_view ending) {
  // Process ids repeat across the hosts that share a folder.
  std::random_device entropy;
  return text("{}{:08x}{:08x}{}", kTemporaryStart, entropy(), entropy(), ending);
}

bool is_temporary_name(std::string_view name, std::string_view ending) {
  return name.starts_with(kTemporaryStart) && name.ends_with(ending);
}

}  // namespace tessera::detail
