#include "tessera/base/small_vector.h"

#include "tessera/base/detail/format.h"

namespace tessera {

int detail::position_from_end(int position, int size) {
  if (size == 0) fail("[{}]: the shape or list is empty; ask for its size() first", position);
  if (position < -size || position >= size) {
    fail("[{}]: the shape or list has {} entries; use {} to {}", position, size, -size, size - 1);
  }
  return position + size;
}

}  // namespace tessera
