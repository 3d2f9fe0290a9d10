#pragma once

#include <optional>
#include <string>
#include <vector>

#include <mpi.h>

#include "tessera/collectives/messages/engine.h"

namespace tessera::detail {

/// Throws for any code but MPI_SUCCESS.
void check_mpi(int code, std::string_view call);

/// Messages over MPI's point-to-point calls, and notices about the job beside them. One thread at
/// a time may use it.
class MpiTransport final : public Transport {
 public:
  struct Notice {
    enum class Kind : char { failed, stop, stopped };

    Kind kind;
    int source;
    std::string text;
  };

  /// `comm` must be the transport's alone.
  explicit MpiTransport(MPI_Comm comm);

  bool send(int to, Envelope envelope, const std::byte* data, Operation& operation) override;
  bool fetch(const Envelope& envelope, std::byte* into, Operation& operation) override;
  void finished(Operation& /*operation*/) override {}

  /// Hands what has arrived or completed to the engine. False if there was nothing.
  bool poll(Engine& engine);
  bool busy() const { return requests_.size() > 1; }

  void send_notice(int to, Notice::Kind kind, const std::string& text = {});
  std::optional<Notice> receive_notice();

  /// Withdraws the standing receive, as MPI_Finalize needs.
  void close();

 private:
  struct Transfer {
    Operation* operation;
    std::vector<std::byte> buffer;
  };

  void listen();
  MPI_Request* add(Operation* operation, std::vector<std::byte> buffer = {});

  MPI_Comm comm_;
  int highest_tag_ = 0;
  int last_tag_ = 0;
  /// Entry 0 is the standing receive for envelopes.
  std::vector<MPI_Request> requests_;
  std::vector<Transfer> transfers_;
  std::vector<int> completed_;
};

}  // namespace tessera::detail
