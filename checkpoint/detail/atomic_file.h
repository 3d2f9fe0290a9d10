#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tessera::detail {

/// A file that is written under another name, and takes the place of `path` on `commit`. A link
/// there is replaced, so the file behind it stays as it is. Only a device or a pipe, such as
/// /dev/stdout, is written directly.
class AtomicFile {
 public:
  explicit AtomicFile(std::string path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(const void* data, int64_t count);
  void commit();

 private:
  [[noreturn]] void fail_to_write() const;

  std::string path_;
  std::string temporary_;
  int descriptor_ = -1;
};

void write_atomically(const std::string& path, std::string_view bytes);

/// A new hidden name that ends in `ending`.
std::string temporary_name(std::string_view ending);
bool is_temporary_name(std::string_view name, std::string_view ending);

}  // namespace tessera::detail
