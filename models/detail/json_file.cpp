#include "tessera/models/detail/json_file.h"

#include "tessera/checkpoint/detail/json.h"

namespace tessera::detail {

nlohmann::json read_json_file(const std::string& path) {
  // Python keeps the last of repeated keys, and these files are made for Python.
  return detail::read_json_object(path, detail::RepeatedKeys::keep_last);
}

}  // namespace tessera::detail
