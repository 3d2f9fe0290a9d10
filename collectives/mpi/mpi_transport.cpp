#include "tessera/collectives/mpi/mpi_transport.h"

#include "tessera/base/detail/format.h"

namespace tessera::detail {
namespace {

// MPI keeps the order of messages with one tag between two ranks, which the engine relies on.
constexpr int kEnvelopeTag = 0;
constexpr int kNoticeTag = 1;
constexpr int kFirstDataTag = 2;
/// Short enough for MPI to send without waiting for the receiver.
constexpr size_t kLongestNotice = 3000;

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

bool MpiTransport::send(int to, Envelope envelope, const std::byte* data, Operation& operation) {
  const bool enclosed = envelope.encloses_data();
  if (!enclosed) {
    last_tag_ = last_tag_ == highest_tag_ ? kFirstDataTag : last_tag_ + 1;
    envelope.tag = last_tag_;
    check_mpi(MPI_Isend(data, static_cast<int>(envelope.bytes), MPI_BYTE, to, envelope.tag, comm_,
                        add(&operation)),
              "MPI_Isend");
  }
  std::vector<std::byte> letter(sizeof envelope + (enclosed ? envelope.bytes : 0));
  std::memcpy(letter.data(), &envelope, sizeof envelope);
  if (enclosed) std::copy_n(data, envelope.bytes, letter.data() + sizeof envelope);
  const std::byte* bytes = letter.data();
  const auto count = static_cast<int>(letter.size());
  // Data that is fetched proves that its envelope arrived, so only one of the two is counted.
  MPI_Request* request = add(enclosed ? &operation : nullptr, std::move(letter));
  check_mpi(MPI_Isend(bytes, count, MPI_BYTE, to, kEnvelopeTag, comm_, request), "MPI_Isend");
  return false;
}

bool MpiTransport::fetch(const Envelope& envelope, std::byte* into, Operation& operation) {
  check_mpi(MPI_Irecv(into, static_cast<int>(envelope.bytes), MPI_BYTE, envelope.source,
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
      const std::byte* letter = transfers_[0].buffer.data();
      Envelope envelope{};
      std::memcpy(&envelope, letter, sizeof envelope);
      engine.deliver(envelope, letter + sizeof envelope);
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

void MpiTransport::send_notice(int to, Notice::Kind kind, const std::string& text) {
  const std::string message = static_cast<char>(kind) + text.substr(0, kLongestNotice);
  const auto* first = reinterpret_cast<const std::byte*>(message.data());
  MPI_Request* request = add(nullptr, {first, first + message.size()});
  // The job is ending anyway, so an error here changes nothing.
  MPI_Isend(transfers_.back().buffer.data(), static_cast<int>(message.size()), MPI_BYTE, to,
            kNoticeTag, comm_, request);
}

std::optional<MpiTransport::Notice> MpiTransport::receive_notice() {
  int found = 0;
  MPI_Status status;
  MPI_Iprobe(MPI_ANY_SOURCE, kNoticeTag, comm_, &found, &status);
  if (found == 0) return std::nullopt;
  int length = 0;
  MPI_Get_count(&status, MPI_BYTE, &length);
  std::string message(length, '\0');
  MPI_Recv(message.data(), length, MPI_BYTE, status.MPI_SOURCE, kNoticeTag, comm_,
           MPI_STATUS_IGNORE);
  return Notice{static_cast<Notice::Kind>(message[0]), status.MPI_SOURCE, message.substr(1)};
}

void MpiTransport::close() {
  check_mpi(MPI_Cancel(requests_.data()), "MPI_Cancel");
  check_mpi(MPI_Wait(requests_.data(), MPI_STATUS_IGNORE), "MPI_Wait");
}

}  // namespace tessera::detail
