// What programs may have of their own beside `using namespace tessera`.

#include <sstream>

#include "tessera/tessera.h"

#include "tests/support/testing.h"

namespace {

namespace program {

using namespace tessera;

template <class T>
std::ostream& operator<<(std::ostream& out, const std::vector<T>& items) {
  return out << items.size() << " items";
}

std::ostream& operator<<(std::ostream& out, const nn::Module& /*module*/) {
  return out << "a module";
}

DTensor operator&(const TensorOrScalar& a, const TensorOrScalar& b) { return a * b; }
DTensor operator~(const DTensor& x) { return 1 - x; }

TEST_CASE("a program's own operators win, and the standard max and clamp keep working") {
  using std::clamp, std::max;
  simulate(1, [](World& world) {
    const DTensor x = full({2}, 0.25, DeviceMesh(world, {1}));
    std::ostringstream out;
    out << x.placements() << ", " << nn::ReLU();
    CHECK_EQ(out.str(), "1 items, a module");
    CHECK_EQ((~x & 2).to_vector<float>(), std::vector<float>{1.5, 1.5});
    CHECK_EQ(max({1, max(2, 3), clamp(9, 0, 4)}), 4);
    CHECK_EQ(max(max(x, clamp(x, 1, 2))).item<float>(), 1);
  });
}

}  // namespace program
}  // namespace
