#pragma once

// ResNet with bottleneck blocks, under the names that transformers gives its weights. Nothing here
// mentions a mesh.

#include <deque>
#include <optional>

#include "tessera/tessera.h"

namespace tessera::examples {

struct NormedConv : nn::Layer {
  NormedConv(int64_t in, int64_t out, int64_t kernel, int64_t stride)
      : convolution(in, out, kernel, {.stride = stride, .padding = kernel / 2, .bias = false}),
        normalization(out) {
    add("convolution", convolution);
    add("normalization", normalization);
  }

  DTensor forward(const DTensor& x) const override { return normalization(convolution(x)); }

  nn::Conv2d convolution;
  nn::BatchNorm normalization;
};

struct Bottleneck : nn::Layer {
  Bottleneck(int64_t in, int64_t out, int64_t stride)
      : reduce(in, out / 4, 1, 1), mix(out / 4, out / 4, 3, stride), widen(out / 4, out, 1, 1) {
    if (in != out || stride != 1) add("shortcut", shortcut.emplace(in, out, 1, stride));
    add("layer.0", reduce);
    add("layer.1", mix);
    add("layer.2", widen);
  }

  DTensor forward(const DTensor& x) const override {
    const DTensor branch = widen(relu(mix(relu(reduce(x)))));
    return relu(branch + (shortcut ? (*shortcut)(x) : x));
  }

  std::optional<NormedConv> shortcut;
  NormedConv reduce;
  NormedConv mix;
  NormedConv widen;
};

struct ResNet : nn::Module {
  ResNet(int64_t stem_width, const std::vector<int64_t>& widths, const std::vector<int>& depths,
         int64_t classes)
      : stem(3, stem_width, 7, 2), classifier(widths.at(depths.size() - 1), classes) {
    add("resnet.embedder.embedder", stem);
    int64_t in = stem_width;
    for (size_t stage = 0; stage < depths.size(); ++stage) {
      for (int i = 0; i < depths[stage]; ++i, in = widths[stage]) {
        add("resnet.encoder.stages." + std::to_string(stage) + ".layers." + std::to_string(i),
            blocks.emplace_back(in, widths[stage], stage > 0 && i == 0 ? 2 : 1));
      }
    }
    add("classifier.1", classifier);
  }

  /// From [batch, 3, rows, columns] to the classes' scores at each place, [batch, rows / 32,
  /// columns / 32, classes]. Their mean is the logits.
  DTensor scores(const DTensor& pixels) const {
    DTensor x = max_pool2d(relu(stem(pixels)), 3, {.stride = 2, .padding = 1});
    for (const Bottleneck& block : blocks) x = block(x);
    return classifier(movedim(x, 1, -1));
  }

  NormedConv stem;
  std::deque<Bottleneck> blocks;
  nn::Linear classifier;
};

}  // namespace tessera::examples
