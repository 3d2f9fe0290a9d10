#include "tests/cuda/emulation/nccl_links.h"

#include <algorithm>
#include <set>
#include <utility>

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "tests/cuda/emulation/machine.h"

namespace emulation {
namespace {

struct Head {
  int64_t rank;
  int64_t channel;
  size_t call_bytes;
  size_t payload_bytes;
};

/// In Linux's abstract namespace, so that no file is left behind.
sockaddr_un address_of(const std::string& name, int rank) {
  sockaddr_un address = {AF_UNIX, {}};
  (name + "-" + std::to_string(rank)).copy(address.sun_path + 1, sizeof address.sun_path - 2);
  return address;
}

bool read_exactly(int socket, void* to, size_t bytes) {
  auto* next = static_cast<char*>(to);
  while (bytes > 0) {
    const ssize_t got = recv(socket, next, bytes, 0);
    if (got <= 0) return false;
    next += got;
    bytes -= got;
  }
  return true;
}

}  // namespace

Links::Links(std::string name, int rank, int size, int gpu)
    : name_(std::move(name)),
      rank_(rank),
      gpu_(gpu),
      listener_(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)),
      outgoing_(size, -1) {
  const sockaddr_un own = address_of(name_, rank);
  if (bind(listener_, reinterpret_cast<const sockaddr*>(&own), sizeof own) != 0 ||
      listen(listener_, size) != 0) {
    violation("NCCL: two members have one rank, or an id is used twice");
  }
  reader_ = std::thread([this] { read_all(); });
}

Links::~Links() {
  stops_ = true;
  // Wakes the reader.
  shutdown(listener_, SHUT_RDWR);
  reader_.join();
  for (const int socket : outgoing_) {
    if (socket >= 0) close(socket);
  }
  close(listener_);
}

bool Links::connect() {
  for (int peer = 0; peer < std::ssize(outgoing_); ++peer) {
    if (outgoing_[peer] >= 0) continue;
    const int line = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const sockaddr_un address = address_of(name_, peer);
    if (::connect(line, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
      close(line);
      return false;
    }
    outgoing_[peer] = line;
    const char* host = std::getenv("NCCL_HOSTID");
    send(peer, Channel::hello, {"", std::to_string(bus_of(gpu_)) + " on " + (host ? host : "")});
  }
  const std::lock_guard lock(mutex);
  return gpus_heard_.size() == outgoing_.size();
}

bool Links::shares_a_gpu() {
  const std::lock_guard lock(mutex);
  return std::set(gpus_heard_.begin(), gpus_heard_.end()).size() < gpus_heard_.size();
}

void Links::send(int peer, Channel channel, const Packet& packet) const {
  const Head head{rank_, static_cast<int64_t>(channel), packet.call.size(), packet.payload.size()};
  const std::string all =
      std::string(reinterpret_cast<const char*>(&head), sizeof head) + packet.call + packet.payload;
  for (size_t sent = 0; sent < all.size();) {
    const ssize_t more =
        ::send(outgoing_[peer], all.data() + sent, all.size() - sent, MSG_NOSIGNAL);
    if (more <= 0) return;
    sent += more;
  }
}

bool Links::has_mail() {
  const std::lock_guard lock(mutex);
  return std::ranges::any_of(inbox, [](const auto& box) { return !box.second.empty(); });
}

void Links::read_all() {
  std::vector<pollfd> sockets = {{listener_, POLLIN, 0}};
  std::map<int, bool> said_goodbye;
  while (!stops_) {
    if (poll(sockets.data(), sockets.size(), 100) <= 0) continue;
    for (size_t i = 1; i < sockets.size(); ++i) {
      const int socket = sockets[i].fd;
      if (socket < 0 || sockets[i].revents == 0 || read_packet(socket, said_goodbye[socket]))
        continue;
      if (!std::exchange(said_goodbye[socket], false)) broken_ = true;
      close(std::exchange(sockets[i].fd, -1));
    }
    if (sockets[0].revents != 0)
      sockets.push_back({accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC), POLLIN, 0});
  }
  for (size_t i = 1; i < sockets.size(); ++i) {
    if (sockets[i].fd >= 0) close(sockets[i].fd);
  }
}

bool Links::read_packet(int socket, bool& said_goodbye) {
  Head head{};
  if (!read_exactly(socket, &head, sizeof head)) return false;
  Packet packet{std::string(head.call_bytes, 0), std::string(head.payload_bytes, 0)};
  if (!read_exactly(socket, packet.call.data(), head.call_bytes) ||
      !read_exactly(socket, packet.payload.data(), head.payload_bytes))
    return false;
  const auto channel = static_cast<Channel>(head.channel);
  const std::lock_guard lock(mutex);
  said_goodbye = channel == Channel::goodbye;
  if (channel == Channel::hello) {
    gpus_heard_.push_back(packet.payload);
  } else {
    inbox[{static_cast<int>(head.rank), channel}].push_back(std::move(packet));
  }
  return true;
}

}  // namespace emulation
