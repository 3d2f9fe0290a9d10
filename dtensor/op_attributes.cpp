#include "tessera/dtensor/op_attributes.h"

#include "tessera/base/detail/format.h"

namespace tessera {

using detail::text;

void AttributeWriter::write(std::string_view name, std::string_view value) {
  *text_ += text("{}{}={}", text_->empty() ? "" : ", ", name, value);
}

void AttributeWriter::write(std::string_view name, Scalar value) {
  if (value.dtype() == DType::boolean) return write(name, text("{}", value.integer() != 0));
  write(name, is_floating(value.dtype()) ? text("{}", value.real()) : text("{}", value.integer()));
}

}  // namespace tessera
