// MPI_Win_allocate_shared would do, but where memory is short its pages fail only on first use,
// with a SIGBUS.

#include "tessera/collectives/mpi/mpi_shared_segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "tessera/base/detail/format.h"
#include "tessera/collectives/mpi/mpi_transport.h"

namespace tessera::detail {
namespace {

bool on_all(MPI_Comm host, bool own) {
  int all = own ? 1 : 0;
  check_mpi(MPI_Allreduce(MPI_IN_PLACE, &all, 1, MPI_INT, MPI_MIN, host), "MPI_Allreduce");
  return all != 0;
}

/// MPI's own segments lie there too, and may not have claimed their pages yet.
bool leaves_half_free(int file, size_t bytes) {
  struct statvfs space {};
  return fstatvfs(file, &space) == 0 && space.f_bavail * space.f_frsize >= 2 * bytes;
}

}  // namespace

std::unique_ptr<SharedSegment> SharedSegment::open(MPI_Comm host, uint64_t job, int lowest_rank,
                                                   bool wanted) {
  int place = 0;
  int count = 0;
  MPI_Comm_rank(host, &place);
  MPI_Comm_size(host, &count);
  if (!on_all(host, wanted && count > 1)) return nullptr;

  const std::string name = text("/tessera-{:016x}-{}", job, lowest_rank);
  const size_t bytes = count * sizeof(Area);
  int file = place == 0 ? shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600) : -1;
  const bool is_maker = file >= 0;
  bool works = on_all(host, place != 0 || (is_maker && leaves_half_free(file, bytes) &&
                                           ftruncate(file, static_cast<off_t>(bytes)) == 0));
  if (works && place != 0) file = shm_open(name.c_str(), O_RDWR, 0);
  works = on_all(host, works && file >= 0);
  if (is_maker) shm_unlink(name.c_str());

  std::unique_ptr<SharedSegment> segment;
  // Each claims its own pages, which then lie near its core.
  if (works && posix_fallocate(file, static_cast<off_t>(place * sizeof(Area)), sizeof(Area)) == 0) {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory != MAP_FAILED)
      segment = std::make_unique<SharedSegment>(static_cast<Area*>(memory), count);
  }
  if (file >= 0) close(file);
  return on_all(host, segment != nullptr) ? std::move(segment) : nullptr;
}

SharedSegment::~SharedSegment() { munmap(areas_, count_ * sizeof(Area)); }

}  // namespace tessera::detail
