#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace emulation {

/// The wires of one emulated communicator: local sockets between processes or threads. They do not
/// use MPI, as NCCL's do not.
class Links {
 public:
  enum class Channel : uint8_t { hello, goodbye, collective, data, readiness };

  struct Packet {
    /// What the call is, which both sides must see alike.
    std::string call;
    std::string payload;
  };

  Links(std::string name, int rank, int size, int gpu);
  Links(const Links&) = delete;
  Links& operator=(const Links&) = delete;
  ~Links();

  /// Never blocks. Whether all members have been reached and heard.
  bool connect();
  bool shares_a_gpu();
  /// A member has gone without a goodbye.
  bool is_broken() const { return broken_; }

  void send(int peer, Channel channel, const Packet& packet) const;
  bool has_mail();

  /// Holds it while it reads `inbox`.
  std::mutex mutex;
  std::map<std::pair<int, Channel>, std::deque<Packet>> inbox;

 private:
  void read_all();
  bool read_packet(int socket, bool& said_goodbye);

  std::string name_;
  int rank_;
  int gpu_;
  int listener_;
  std::vector<int> outgoing_;
  std::vector<std::string> gpus_heard_;
  std::atomic<bool> broken_ = false;
  std::atomic<bool> stops_ = false;
  std::thread reader_;
};

}  // namespace emulation
