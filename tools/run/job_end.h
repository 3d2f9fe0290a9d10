#pragma once

#include <cstdint>
#include <string>

namespace tessera::run {

/// How a start of the job has ended without success, by its status and its flight records.
struct JobEnd {
  enum class Kind : uint8_t {
    /// No rank came to its program.
    not_started,
    /// It ended with an error of its own before it had begun its work.
    refused,
    /// Something outside killed a rank.
    killed,
    failed,
    /// It has ended as it should after a stop request.
    stopped,
  };

  Kind kind = Kind::failed;
  int status = 0;
  /// Which rank failed and why, without a full stop.
  std::string cause;
  /// The steps that were done, or -1 if it had not come to any or does not count them.
  int64_t steps = -1;
  /// "at step 7". Failures with the same words here count as one that has come again. It is empty
  /// where there is no telling.
  std::string place;
  /// Whether any rank is known to have begun its work.
  bool has_begun = false;
};

/// The flight records in a folder that a job makes from now on.
class JobRecords {
 public:
  explicit JobRecords(std::string folder);

  bool takes_stop_requests() const;
  JobEnd examine(int status) const;

 private:
  bool exist() const;

  std::string folder_;
  uint64_t earlier_job_ = 0;
};

}  // namespace tessera::run
