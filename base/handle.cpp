#include "tessera/base/handle.h"

#include "tessera/base/detail/format.h"

namespace tessera {

void detail::refuse_empty_handle(const char* type) {
  fail("{}: this one is empty: it was moved from, or never given a value; assign one first", type);
}

}  // namespace tessera
