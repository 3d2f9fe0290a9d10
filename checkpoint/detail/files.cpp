#include "tessera/checkpoint/detail/files.h"

#include <algorithm>
#include <cerrno>
#include <system_error>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tessera/base/detail/format.h"

namespace tessera::detail {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

InputFile::InputFile(std::string path) : path_(std::move(path)) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  descriptor_ = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor_ < 0) fail("{}: cannot open the file: {}", path_, last_error());
  struct stat status {};
  if (::fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    ::close(descriptor_);
    fail("{}: this is not a regular file", path_);
  }
  size_ = status.st_size;
}

InputFile::~InputFile() { ::close(descriptor_); }

void InputFile::read(int64_t offset, int64_t count, void* into, std::string_view what) const {
  for (int64_t done = 0; done < count;) {
    const ssize_t got =
        ::pread(descriptor_, static_cast<char*>(into) + done, count - done, offset + done);
    if (got > 0) {
      done += got;
    } else if (got == 0) {
      fail("{}: the file was cut off while it was open; {} is incomplete", path_, what);
    } else if (errno != EINTR) {
      fail("{}: cannot read {}: {}", path_, what, last_error());
    }
  }
}

std::string InputFile::read(int64_t offset, int64_t count, std::string_view what) const {
  std::string bytes(count, '\0');
  read(offset, count, bytes.data(), what);
  return bytes;
}

void refuse_lfs_pointer(const InputFile& file) {
  constexpr std::string_view kStart = "version https://git-lfs";
  if (file.read(0, std::min(file.size(), std::ssize(kStart)), "the start") == kStart) {
    fail("{}: this is a Git LFS pointer and not the file itself; fetch it with `git lfs pull`",
         file.path());
  }
}

}  // namespace tessera::detail
