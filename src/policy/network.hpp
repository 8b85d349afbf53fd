// A perceptron with two hidden layers and one output. Its weights are one flat vector, so that an optimiser
// need not know its shape.
#pragma once

#include <cstddef>
#include <random>
#include <span>
#include <vector>

namespace tilehound::policy {

constexpr int kFirstLayer = 48;
constexpr int kSecondLayer = 24;

// The first layer's weights come last, input by input, so a new input only appends kFirstLayer of them.
constexpr size_t weight_count(size_t inputs) {
  return 1 + kSecondLayer * (2 + kFirstLayer) + kFirstLayer * (1 + inputs);
}

// Its output is 0 for any input, until it is trained.
std::vector<float> initial_weights(size_t inputs, std::mt19937& random);

// Samples, one after another. They may lack the network's last inputs, which then count as 0.
struct Batch {
  size_t width = 0;
  std::vector<float> values;

  size_t size() const { return width == 0 ? 0 : values.size() / width; }
};

struct Activations {
  std::vector<float> first;
  std::vector<float> second;
  std::vector<float> outputs;  // One for each sample.
};

Activations forward(std::span<const float> weights, const Batch& batch);

// Adds to `gradient` that of a loss whose derivatives by the outputs are `slopes`.
void backward(std::span<const float> weights, const Batch& batch, const Activations& activations,
              std::span<const float> slopes, std::span<float> gradient);

}  // namespace tilehound::policy
