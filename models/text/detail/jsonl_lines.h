#pragma once

#include <fstream>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace tessera::detail {

/// The lines of some files that are not blank, in order or shuffled, in constant memory.
///
/// The lines are divided into blocks of equally many, and only each block's start is remembered. A
/// pass shuffles the blocks, takes them in groups, and reads a line from each block of a group in
/// turn. Up to `kMostBlocks` lines, a block is one line and the shuffle is complete. All of it goes
/// by the numbers of lines and not by bytes, so line endings and blank lines change nothing.
class JsonlLines {
 public:
  /// Calls `visit` with each line, and adds the file and the line's number to what that throws.
  using Visitor = std::function<void(const std::string& line)>;
  JsonlLines(std::vector<std::string> files, const Visitor& visit);

  int64_t count() const { return count_; }
  /// Starts a pass. Without a seed it goes in order.
  void start(std::optional<uint64_t> seed, int64_t pass);
  /// Visits the pass's next line, of which there must be one.
  void next(const Visitor& visit);
  /// Passes over so many lines after `start`, and reads few of them.
  void skip(int64_t lines);

 private:
  static constexpr size_t kMostBlocks = 1 << 14;
  static constexpr size_t kBlocksInGroup = 256;

  /// Where the next line of a block is looked for.
  struct Cursor {
    size_t file = 0;
    int64_t offset = 0;
    /// How many of the file's lines come before it, blank ones too.
    int64_t lines_before = 0;
    int64_t lines_left = 0;
  };

  /// Reads the next line that is not blank, and moves `at` past it. False at the end of the last
  /// file.
  bool read(Cursor& at);
  bool read_line(Cursor& at);
  void visit_line(const Cursor& after, const Visitor& visit) const;
  void open_next_group();

  std::vector<std::string> files_;
  int64_t count_ = 0;
  std::vector<Cursor> blocks_;

  /// The pass's blocks that are still to come, from the last, and those of the open group.
  std::vector<uint32_t> order_;
  size_t blocks_in_group_ = 1;
  std::vector<Cursor> group_;
  size_t turn_ = 0;

  std::ifstream stream_;
  /// Where the stream stands, if it is open.
  Cursor stream_at_;
  std::string line_;
};

}  // namespace tessera::detail
