#include "policy/network.hpp"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <type_traits>

namespace tilehound::policy {
namespace {

template <class Float, class Dense>
using View = Eigen::Map<std::conditional_t<std::is_const_v<Float>, const Dense, Dense>>;

// The parts of a flat vector of weights, or of their gradient.
template <class Float>
struct Layers {
  Layers(Float* data, size_t inputs)
      : output_bias(*data),
        output(data + 1, kSecondLayer),
        second_bias(output.data() + kSecondLayer, kSecondLayer),
        second(second_bias.data() + kSecondLayer, kSecondLayer, kFirstLayer),
        first_bias(second.data() + second.size(), kFirstLayer),
        first(first_bias.data() + kFirstLayer, kFirstLayer, static_cast<Eigen::Index>(inputs)) {}

  Float& output_bias;
  View<Float, Eigen::VectorXf> output;
  View<Float, Eigen::VectorXf> second_bias;
  View<Float, Eigen::MatrixXf> second;
  View<Float, Eigen::VectorXf> first_bias;
  View<Float, Eigen::MatrixXf> first;
};

// A column for each sample.
template <class Float>
View<Float, Eigen::MatrixXf> columns(Float* data, size_t height, size_t samples) {
  return {data, static_cast<Eigen::Index>(height), static_cast<Eigen::Index>(samples)};
}

// Squareplus, (x + sqrt(x² + 1)) / 2: a smooth rectifier that needs no exponential.
void activate(Eigen::Map<Eigen::MatrixXf>& x) { x = 0.5F * (x.array() + (x.array().square() + 1).sqrt()); }

// Its derivative, from its result.
auto steepness(const Eigen::Map<const Eigen::MatrixXf>& y) {
  return y.array().square() / (y.array().square() + 0.25F);
}

}  // namespace

std::vector<float> initial_weights(size_t inputs, std::mt19937& random) {
  std::vector<float> weights(weight_count(inputs));
  Layers<float> layers(weights.data(), inputs);
  for (auto* matrix : {&layers.first, &layers.second}) {
    std::normal_distribution<float> normal(0, 1 / std::sqrt(static_cast<float>(matrix->cols())));
    std::generate_n(matrix->data(), matrix->size(), [&] { return normal(random); });
  }
  return weights;
}

Activations forward(std::span<const float> weights, const Batch& batch) {
  const size_t samples = batch.size();
  Activations found{std::vector<float>(kFirstLayer * samples), std::vector<float>(kSecondLayer * samples),
                    std::vector<float>(samples)};
  const Layers<const float> layers(weights.data(), batch.width);
  auto first = columns(found.first.data(), kFirstLayer, samples);
  auto second = columns(found.second.data(), kSecondLayer, samples);

  first.noalias() = layers.first * columns(batch.values.data(), batch.width, samples);
  first.colwise() += layers.first_bias;
  activate(first);
  second.noalias() = layers.second * first;
  second.colwise() += layers.second_bias;
  activate(second);
  for (Eigen::Index i = 0; i < second.cols(); ++i) {
    found.outputs[i] = layers.output.dot(second.col(i)) + layers.output_bias;
  }
  return found;
}

void backward(std::span<const float> weights, const Batch& batch, const Activations& activations,
              std::span<const float> slopes, std::span<float> gradient) {
  const size_t samples = batch.size();
  const Layers<const float> layers(weights.data(), batch.width);
  Layers<float> sums(gradient.data(), batch.width);
  const auto first = columns(activations.first.data(), kFirstLayer, samples);
  const auto second = columns(activations.second.data(), kSecondLayer, samples);

  Eigen::MatrixXf by_second(kSecondLayer, samples);
  for (Eigen::Index i = 0; i < second.cols(); ++i) {
    sums.output_bias += slopes[i];
    sums.output += slopes[i] * second.col(i);
    by_second.col(i) = slopes[i] * layers.output;
  }
  by_second.array() *= steepness(second);
  sums.second_bias += by_second.rowwise().sum();
  sums.second.noalias() += by_second * first.transpose();

  Eigen::MatrixXf by_first = layers.second.transpose() * by_second;
  by_first.array() *= steepness(first);
  sums.first_bias += by_first.rowwise().sum();
  sums.first.noalias() += by_first * columns(batch.values.data(), batch.width, samples).transpose();
}

}  // namespace tilehound::policy
