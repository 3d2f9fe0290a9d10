#include "tessera/collectives/mpi/mpi_transport.h"

#include "tessera/base/detail/format.h"

namespace tessera::detail {
namespace {

// MPI keeps the order of messages with one tag between two ranks, which the engine relies on.
constexpr int kEnvelopeTag = 0;
constexpr int kFirstDataTag = 2;
/// MPI sends a message without a handshake up to some power of two, its own header included. Data
/// often has just that size, and fits once the envelope carries so much of it.
constexpr int32_t kHeadBytes = 256;

}  // namespace

void check_mpi(int code, std::string_view call) {
  if (code == MPI_SUCCESS) return;
  char message[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  MPI_Error_string(code, message, &length);
  fail("{} failed: {}", call, std::string_view(message, length));
}

MpiTransport::MpiTransport(MPI_Comm comm) : comm_(comm) {
  int* highest = nullptr;
  int found = 0;
  check_mpi(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, &highest, &found), "MPI_Comm_get_attr");
  highest_tag_ = found != 0 ? *highest : 32767;
  last_tag_ = highest_tag_;
  add(nullptr, std::vector<std::byte>(sizeof(Envelope) + kMostEnclosed));
  listen();
}

MPI_Request* MpiTransport::add(Operation* operation, std::vector<std::byte> buffer) {
  transfers_.push_back({operation, std::move(buffer)});
  return &requests_.emplace_back(MPI_REQUEST_NULL);
}

void MpiTransport::listen() {
  std::vector<std::byte>& inbox = transfers_[0].buffer;
  check_mpi(MPI_Irecv(inbox.data(), static_cast<int>(inbox.size()), MPI_BYTE, MPI_ANY_SOURCE,
                      kEnvelopeTag, comm_, requests_.data()),
            "MPI_Irecv");
}

int MpiTransport::offer(int to, const std::byte* data, int64_t bytes, Operation& operation) {
  last_tag_ = last_tag_ == highest_tag_ ? kFirstDataTag : last_tag_ + 1;
  check_mpi(
      MPI_Isend(data, static_cast<int>(bytes), MPI_BYTE, to, last_tag_, comm_, add(&operation)),
      "MPI_Isend");
  return last_tag_;
}

bool MpiTransport::send(int to, Envelope envelope, const Part& part, Operation& operation) {
  const bool enclosed = envelope.encloses_data();
  envelope.head_bytes = enclosed ? 0 : kHeadBytes;
  std::vector<std::byte> packet(sizeof envelope + envelope.enclosed_bytes());
  if (enclosed) {
    part.pack(packet.data() + sizeof envelope);
  } else {
    const std::byte* data = part.dense();
    std::memcpy(packet.data() + sizeof envelope, data, kHeadBytes);
    envelope.tag = offer(to, data + kHeadBytes, envelope.bytes - kHeadBytes, operation);
  }
  std::memcpy(packet.data(), &envelope, sizeof envelope);
  const std::byte* bytes = packet.data();
  const auto count = static_cast<int>(packet.size());
  // Data that is fetched proves that its envelope arrived, so only one of the two is counted.
  MPI_Request* request = add(enclosed ? &operation : nullptr, std::move(packet));
  check_mpi(MPI_Isend(bytes, count, MPI_BYTE, to, kEnvelopeTag, comm_, request), "MPI_Isend");
  return false;
}

bool MpiTransport::fetch(const Envelope& envelope, std::byte* into, Operation& operation) {
  check_mpi(MPI_Irecv(into, envelope.bytes - envelope.head_bytes, MPI_BYTE, envelope.source,
                      envelope.tag, comm_, add(&operation)),
            "MPI_Irecv");
  return false;
}

bool MpiTransport::poll(Engine& engine) {
  int count = 0;
  completed_.resize(requests_.size());
  check_mpi(MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count,
                         completed_.data(), MPI_STATUSES_IGNORE),
            "MPI_Testsome");
  if (count <= 0) return false;
  // From the back, so that filling a hole moves no entry that is still to be handled.
  std::sort(completed_.begin(), completed_.begin() + count);
  for (int i = count - 1; i >= 0; --i) {
    const int index = completed_[i];
    if (index == 0) {
      const std::byte* packet = transfers_[0].buffer.data();
      Envelope envelope{};
      std::memcpy(&envelope, packet, sizeof envelope);
      engine.deliver(envelope, packet + sizeof envelope);
      listen();
      continue;
    }
    Operation* operation = transfers_[index].operation;
    std::swap(transfers_[index], transfers_.back());
    std::swap(requests_[index], requests_.back());
    transfers_.pop_back();
    requests_.pop_back();
    if (operation) engine.transferred(*operation);
  }
  return true;
}

void MpiTransport::close() {
  check_mpi(MPI_Cancel(requests_.data()), "MPI_Cancel");
  check_mpi(MPI_Wait(requests_.data(), MPI_STATUS_IGNORE), "MPI_Wait");
}

}  // namespace tessera::detail
