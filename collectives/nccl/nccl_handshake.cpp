#include "tessera/collectives/nccl/nccl_handshake.h"

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/hash.h"
#include "tessera/collectives/detail/rank_list.h"
#include "tessera/tensor/cuda/choice.h"
#include "tessera/tensor/cuda/gpu.h"

namespace tessera::detail {
namespace {

/// These handshakes have queues of their own, beside those of the collectives.
constexpr uint64_t kMeeting = 0x4e43434c;
constexpr uint64_t kAgreeing = kMeeting + 1;

/// NCCL refuses two ranks with the same host and PCI address, and takes NCCL_HOSTID for the host.
/// The UUID would not do, since the MIG instances of one GPU share only the address.
uint64_t gpu_identity(const Backend& host) {
  cudaDeviceProp properties;
  cuda::check(cudaGetDeviceProperties(&properties, cuda::Gpu::current().index()),
              "asking about the GPU");
  const char* host_name = std::getenv("NCCL_HOSTID");
  const uint64_t place =
      mix_all(host.host_of(host.rank()), std::string_view(host_name ? host_name : ""));
  return mix_all(place,
                 std::array{properties.pciDomainID, properties.pciBusID, properties.pciDeviceID});
}

/// A sum of tables in which each member fills its own part: the id, the absentees, and the GPUs.
constexpr int64_t kIdWords = sizeof(ncclUniqueId) / sizeof(int64_t);

/// For two ranks on the calling rank's GPU.
void warn_of_shared_gpu(int rank, int other) {
  static bool warned = false;
  if (std::exchange(warned, true)) return;
  const int count = cuda::count_gpus();
  const std::string remedy = count > 1 ? text(
                                             "they see {} GPUs: start no more ranks on a host, and "
                                             "look at LOCAL_RANK and calls of cudaSetDevice",
                                             count)
                                       : "they see no other: look at CUDA_VISIBLE_DEVICES, or set "
                                         "TESSERA_USE_NCCL=0 if that is meant";
  const std::string warning = text(
      "tessera: warning: ranks {} and {} have picked the same GPU, number {}, so their "
      "collectives pass through the host; {}\n",
      rank, other, cuda::Gpu::current().index(), remedy);
  std::fputs(warning.c_str(), stderr);
}

/// Whether it can be loaded. If not, the user hears once why collectives are slow.
bool has_nccl(int rank) {
  static const bool loaded = [rank] {
    try {
      nccl();
      return true;
    } catch (const Error& error) {
      std::fprintf(stderr,
                   "tessera: warning: rank %d passes data between GPUs through the host: %s\n",
                   rank, error.what());
      return false;
    }
  }();
  return loaded;
}

}  // namespace

NcclHandshake::NcclHandshake(Backend& host, uint64_t key, const std::vector<int>& ranks, int member,
                             std::shared_ptr<const MemberTree> tree)
    : host_(host), ranks_(ranks), member_(member) {
  std::vector<int64_t> table(kIdWords + 1 + ranks.size());
  ncclUniqueId id = {};
  const bool able = has_nccl(host.rank());
  if (able && member == 0) {
    const ncclResult_t result = nccl().unique_id(&id);
    if (result != ncclSuccess) {
      fail(
          "NCCL cannot start: {}; NCCL_DEBUG=WARN tells more, and TESSERA_USE_NCCL=0 does without "
          "it",
          nccl().error_text(result));
    }
  }
  std::memcpy(table.data(), &id, sizeof id);
  table[kIdWords] = able ? 0 : 1;
  table[kIdWords + 1 + member] = static_cast<int64_t>(gpu_identity(host));

  const Tensor own = Tensor::from(table);
  table_ = Tensor::empty(own.shape(), DType::int64);
  Collective sum{.description = {CollectiveKind::all_reduce, DType::int64, own.shape()},
                 .input = own,
                 .result = table_,
                 .is_control = true};
  // The members may be in different ops.
  sum.description.serves = {};
  std::string_view("the start of NCCL")
      .copy(sum.description.serves.data(), sum.description.serves.size() - 1);
  const Ticket ticket{std::make_shared<const std::vector<int>>(ranks), member, mix(kMeeting, key),
                      0, std::move(tree)};
  request_ = host.start(ticket, std::move(sum));
}

std::optional<ncclUniqueId> NcclHandshake::wait() const {
  host_.wait(*request_);
  const std::vector<int64_t> table = table_.to_vector<int64_t>();
  const std::span gpus = std::span(table).subspan(kIdWords + 1);
  const auto first = std::ranges::find(gpus, gpus[member_]);
  const auto second = std::find(first + 1, gpus.end(), gpus[member_]);
  if (second != gpus.end() && first - gpus.begin() == member_)
    warn_of_shared_gpu(host_.rank(), ranks_[second - gpus.begin()]);
  if (table[kIdWords] > 0 || std::set(gpus.begin(), gpus.end()).size() < gpus.size())
    return std::nullopt;
  ncclUniqueId id;
  std::memcpy(&id, table.data(), sizeof id);
  return id;
}

Agreement::Agreement(Backend& host, const Ticket& ticket, const Collective& collective)
    : host_(host), ticket_(ticket) {
  const auto size = static_cast<int>(ticket.ranks->size());
  const bool pairwise = collective.is_pairwise();
  const Shape shape = {size, sizeof(Summary)};
  Tensor leaving = Tensor::empty(shape, DType::uint8);
  std::byte* summaries = leaving.mutable_bytes();
  arriving_ = Tensor::empty(shape, DType::uint8);
  Collective exchange{
      .description = {pairwise ? collective.description.kind : CollectiveKind::all_to_all,
                      DType::uint8, shape},
      .result = arriving_,
      .is_control = true};
  const auto has = [&](const std::vector<Piece>& pieces, int peer) {
    return pairwise ? !pieces.empty() && pieces[0].peer == peer : peer != ticket.rank;
  };
  for (int peer = 0; peer < size; ++peer) {
    if (has(collective.sends, peer)) {
      const Summary summary = summarize(collective.description, collective.sends, peer);
      std::memcpy(summaries + peer * sizeof summary, &summary, sizeof summary);
      exchange.sends.push_back({peer, Region(leaving.narrow(0, peer, 1))});
    }
    if (has(collective.receives, peer)) {
      expected_.emplace_back(peer, summarize(collective.description, collective.receives, peer));
      exchange.receives.push_back({peer, Region(arriving_.narrow(0, peer, 1))});
    }
  }
  request_ = host.start({ticket.ranks, ticket.rank, mix(ticket.queue, kAgreeing), ticket.sequence},
                        std::move(exchange));
}

Agreement::Summary Agreement::summarize(const Description& description,
                                        const std::vector<Piece>& pieces, int peer) {
  Summary summary{description, 0, 0};
  for (const Piece& piece : pieces) {
    // A reduction's sizes follow from its description.
    if (piece.peer != peer || description.reduces()) continue;
    summary.count = piece.region.numel();
    if (description.kind == CollectiveKind::permute)
      summary.shape_digest = mix_all(0, piece.region.tensor().shape());
  }
  return summary;
}

void Agreement::verify() {
  host_.wait(*request_);
  for (const auto& [peer, own] : expected_) {
    Summary other;
    std::memcpy(&other, arriving_.bytes() + peer * sizeof other, sizeof other);
    const bool same_call = agree(other.description, own.description);
    if (same_call && other.count == own.count && other.shape_digest == own.shape_digest) continue;
    const int rank = (*ticket_.ranks)[peer];
    const std::string difference =
        same_call ? text("in {}, rank {} sends {} elements where rank {} expects {}{}",
                         own.description, rank, other.count, host_.rank(), own.count,
                         other.count == own.count ? " in another shape" : "")
                  : text("rank {} calls {}, but rank {} calls {}", rank, other.description,
                         host_.rank(), own.description);
    host_.fail_job({text("ranks disagree about collective {} of the group {}: {}", ticket_.sequence,
                         describe_ranks(*ticket_.ranks), difference)});
  }
}

}  // namespace tessera::detail
