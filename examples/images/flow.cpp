// Flow in a periodic square, by a pseudo-spectral method on a grid that is cut along both dims. It
// checks itself against an exact solution and one rank, and draws a shear layer that rolls up.
// Start it directly to simulate four ranks, or under mpirun. It takes the picture's path.

#include <cmath>
#include <cstdio>
#include <numbers>

#include "examples/images/picture.h"

using namespace tessera;

namespace {

constexpr double kStep = 0.02;
constexpr double kWind = 0.5;
constexpr TensorOptions kDoubles = {.dtype = DType::float64};

struct Flow {
  Flow(const DeviceMesh& mesh, int64_t points, const Placements& cuts = {Shard(0), Shard(1)})
      : n(points) {
    const double spacing = 2 * std::numbers::pi / static_cast<double>(n);
    const DTensor grid = zeros({n, n}, mesh, cuts, kDoubles);
    y = grid + (arange(n, mesh).to(DType::float64) * spacing).unsqueeze(1);
    x = grid + arange(n, mesh).to(DType::float64) * spacing;
    ky = fft::fftfreq(n, mesh, 1 / static_cast<double>(n), kDoubles).unsqueeze(1);
    kx = fft::rfftfreq(n, mesh, 1 / static_cast<double>(n), kDoubles);
    k2 = kx * kx + ky * ky;
  }

  DTensor derivative(const DTensor& spectrum, const DTensor& k) const {
    return fft::irfftn(make_complex(0, k) * spectrum, {}, {.sizes = {n, n}});
  }

  /// The vorticity is carried along by its own velocity and a steady wind, and spreads.
  DTensor change(const DTensor& w, const DTensor& viscosity) const {
    const DTensor stream = w / maximum(k2, 1);
    const DTensor along_x = (derivative(stream, ky) + kWind) * derivative(w, kx);
    const DTensor carried = fft::rfftn(along_x - derivative(stream, kx) * derivative(w, ky));
    // Products alias into the top third of the frequencies.
    return -carried * (9 * k2 < n * n) - viscosity * k2 * w;
  }

  /// By Runge and Kutta's method of the third order.
  DTensor after(int steps, const DTensor& vorticity, const DTensor& viscosity) const {
    DTensor w = fft::rfftn(vorticity);
    for (int step = 0; step < steps; ++step) {
      const DTensor first = w + kStep * change(w, viscosity);
      const DTensor second = 0.75 * w + 0.25 * (first + kStep * change(first, viscosity));
      w = (w + 2 * (second + kStep * change(second, viscosity))) / 3;
    }
    return fft::irfftn(w, {}, {.sizes = {n, n}});
  }

  DTensor shear_layer() const { return 3 * pow(sin(y), 31) + 0.1 * cos(2 * x); }

  int64_t n;
  DTensor x, y, kx, ky, k2;
};

void run(World& world, const std::string& picture) {
  const DeviceMesh mesh(world, {-1, world.size() % 2 == 0 ? 2 : 1});
  const auto show = [&](const char* what, const DTensor& difference) {
    const auto most = abs(difference).max().item<double>();
    if (world.rank() == 0) std::printf("%s: %.0e\n", what, most);
  };

  // Taylor and Green's vortices only drift with the wind and fade, by exp(-2 * viscosity * time).
  const Flow small(mesh, 33);
  const DTensor viscosity = full({}, 0.1, mesh, {}, kDoubles).requires_grad();
  const DTensor vortices = small.after(50, sin(small.x) * sin(small.y), viscosity);
  show("off the exact solution", vortices - sin(small.x - kWind) * sin(small.y) * std::exp(-0.2));
  mean(square(vortices)).backward();
  show("off its gradient by the viscosity", viscosity.grad() + std::exp(-0.4));

  const auto rolled_up = [](const Flow& flow, int steps) {
    return flow.after(steps, flow.shear_layer(), full({}, 2e-3, flow.x.mesh(), {}, kDoubles));
  };
  const DTensor alone = rolled_up(Flow(mesh.local(), 33, {}), 50);
  show("off one rank", rolled_up(small, 50).full_tensor() - alone);

  const DTensor coarse = rolled_up(Flow(mesh, 64), 400).reshape({1, 1, 64, 64});
  const DTensor w = interpolate(coarse, 256, Interpolation::linear).squeeze() / 3;
  examples::write_picture(picture, stack({1 + minimum(w, 0), 1 - abs(w), 1 - maximum(w, 0)}));
}

}  // namespace

int main(int argc, char** argv) {
  const std::string picture = argc > 1 ? argv[1] : "flow.png";
  return launch(argc, argv, [&](World& world) { run(world, picture); }, {.simulated_ranks = 4});
}
