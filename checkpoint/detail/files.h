#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tessera::detail {

/// A regular file, open for reading. It is not mapped, so that a file that shrinks gives an error
/// and not a signal.
class InputFile {
 public:
  explicit InputFile(std::string path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  const std::string& path() const { return path_; }
  /// In bytes, when it was opened.
  int64_t size() const { return size_; }
  /// Reads exactly `count` bytes. An error names them as `what`.
  void read(int64_t offset, int64_t count, void* into, std::string_view what) const;
  std::string read(int64_t offset, int64_t count, std::string_view what) const;

 private:
  std::string path_;
  int descriptor_ = -1;
  int64_t size_ = 0;
};

/// Explains the small text file that a clone without Git LFS leaves in place of a large file.
void refuse_lfs_pointer(const InputFile& file);

}  // namespace tessera::detail
