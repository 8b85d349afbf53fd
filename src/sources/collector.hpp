// Gathers what the importers find into one workload.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>

#include "base/error.hpp"
#include "sources/product.hpp"
#include "sources/sources.hpp"

namespace tilehound::sources {

class Collector {
 public:
  // Throws Cause::kBadInput if an option is malformed.
  explicit Collector(const Options& options);

  const Options& options() const { return options_; }

  // Messages from here on are about this source.
  void begin_source(std::string name);
  const std::string& source() const { return source_; }

  // Fills in what is open from the options, adds gradients if asked, and merges. Throws Cause::kBadInput.
  void add(const Product& product);

  // Merges it, and if asked the backward pass of attention. Throws Cause::kBadInput if there are too many
  // shapes.
  void add(ProblemPtr problem, int64_t calls, const std::string& planned_config = "",
           const Origin& origin = {});
  void add_unsupported(Unsupported problem, const Origin& origin = {});

  // The options' token counts, or else the usual ones.
  const std::vector<int64_t>& token_counts();

  // Runs `read`, and keeps what it throws as the error of `line`. Throws only to abandon the source, when it
  // has too many errors or shapes.
  template <class Read>
  void attempt(int64_t line, const Read& read) {
    try {
      read();
    } catch (const Error& failure) {
      error(line, failure.what());
    }
    check_limits();
  }

  // A line of 0 stands for the whole source.
  void error(int64_t line, std::string_view message);
  // Each text is given once for a source.
  void warn(std::string_view message);

  // Whether this source has given a product, a model or an error.
  bool found_anything() const { return found_anything_; }

  // For an importer that has applied the options that are only for models.
  void note_model() { saw_model_ = found_anything_ = true; }

  Workload finish();

 private:
  void check_limits() const;
  Product filled_in(Product product);
  void merge(const Product& product);
  void merge_gradients(const Product& forward);
  void merge(ProblemPtr problem, int64_t calls, const std::string& planned_config, const Origin& origin);
  void merge_unsupported(const Product& product, const std::string& reason);

  Options options_;
  Workload workload_;
  std::unordered_map<std::string, size_t> entry_index_;
  std::unordered_map<std::string, size_t> unsupported_index_;
  bool used_tokens_ = false;
  bool saw_model_ = false;

  std::string source_;
  std::set<std::string, std::less<>> source_warnings_;
  int source_errors_ = 0;
  bool found_anything_ = false;
};

}  // namespace tilehound::sources
