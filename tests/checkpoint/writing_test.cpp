#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tessera/checkpoint/detail/atomic_file.h"
#include "tessera/checkpoint/detail/staged_folder.h"
#include "tessera/checkpoint/safetensors.h"
#include "tessera/inspect/picture.h"
#include "tessera/inspect/trace.h"

#include "tests/support/files.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

namespace fs = std::filesystem;

int64_t count_in(const fs::path& folder) {
  return std::distance(fs::directory_iterator(folder), {});
}

TEST_CASE("every writer replaces a link, and leaves the file behind it") {
  simulate(1, [](World& world) {
    const std::function<void(const std::string&)> writers[] = {
        [](const std::string& path) {
          save_safetensors(path, {{"w", iota({2})}});
        },
        [](const std::string& path) { save_svg(path, Layout({4}, {2}, {Shard(0)})); },
        [&](const std::string& path) { save_chrome_trace(world, path, Trace()); }};
    for (const auto& write : writers) {
      const TemporaryFolder folder;
      write_file(folder / "source", "old");
      fs::permissions(folder / "source", fs::perms(0600));
      fs::create_symlink("source", folder / "soft");
      fs::create_symlink("absent", folder / "dangling");
      fs::create_hard_link(folder / "source", folder / "hard");
      write(folder / "new");
      for (const char* name : {"soft", "dangling", "hard"}) {
        write(folder / name);
        CHECK(read_file(folder / name) == read_file(folder / "new"));
      }
      CHECK(read_file(folder / "source") == "old");
      CHECK(fs::status(folder / "hard").permissions() == fs::perms(0600));
      CHECK(count_in(folder.path()) == 5);
    }
  });
}

TEST_CASE("a pipe is written directly, and one without a reader is an error") {
  const TemporaryFolder folder;
  const std::string pipe = folder / "pipe";
  REQUIRE(mkfifo(pipe.c_str(), 0600) == 0);
  CHECK_ERROR(detail::write_atomically(pipe, "ab"), "pipe", "cannot write");
  const int reader = open(pipe.c_str(), O_RDONLY | O_NONBLOCK);
  detail::write_atomically(pipe, "ab");
  detail::write_atomically("/dev/fd/" + std::to_string(reader), "cd");
  std::string got(4, ' ');
  CHECK(read(reader, got.data(), got.size()) == 4);
  CHECK(got == "abcd");
  close(reader);
}

TEST_CASE("a staged folder changes only on its commit, and only the names that it is given") {
  const TemporaryFolder folder;
  fs::create_directory(folder / "sub");
  for (const char* name : {"a", "stale", "notes", "sub/stale"}) write_file(folder / name, "old");
  for (const bool commits : {false, true}) {
    {
      detail::StagedFolder staged(folder.path());
      fs::create_directory(staged.path_of("sub"));
      for (const char* name : {"a", "sub/b"}) write_file(staged.path_of(name), "new");
      CHECK_ERROR(detail::StagedFolder(folder.path()), "another job");
      if (commits) staged.commit({"stale", "sub", "absent", "a"});
    }
    CHECK(read_file(folder / "a") == (commits ? "new" : "old"));
    CHECK(count_in(folder.path()) == (commits ? 3 : 4));
    CHECK(fs::exists(folder / "sub/stale") == !commits);
  }
  CHECK(read_file(folder / "sub/b") == "new");
  CHECK(read_file(folder / "notes") == "old");
  CHECK_FALSE(fs::is_symlink(folder / "a"));
}

}  // namespace
}  // namespace tessera::testing
