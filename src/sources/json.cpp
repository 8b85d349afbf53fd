#include "sources/json.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "ops/gemm/shape.hpp"
#include "sources/importers.hpp"
#include "sources/model.hpp"
#include "sources/stated.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

constexpr size_t kMaxObjectBytes = size_t{8} << 20;
constexpr int kMaxDepth = 64;
constexpr std::string_view kEventsKey = "\"traceEvents\"";

// Follows JSON text byte by byte, far enough to tell what is inside a string.
class StringTracker {
 public:
  // Whether `c` is part of a string, its quotes included.
  bool take(char c) {
    if (!inside_) return inside_ = c == '"';
    // No string spans lines, so a stray quote in a kernel's name spoils one line only.
    if (c == '\n' || (c == '"' && !escaped_)) inside_ = false;
    escaped_ = inside_ && c == '\\' && !escaped_;
    return true;
  }

 private:
  bool inside_ = false;
  bool escaped_ = false;
};

// Follows JSON text to the end of an object.
class ObjectEnd {
 public:
  // `depth` is 1 if the object has begun.
  explicit ObjectEnd(int depth = 0) : depth_(depth) {}

  // How much of `text`, which is not empty, belongs to the object.
  size_t take(std::string_view text) {
    size_t length = 0;
    do {
      const char c = text[length++];
      if (!strings_.take(c)) depth_ += (c == '{') - (c == '}');
    } while (depth_ > 0 && length < text.size());
    return length;
  }
  bool reached() const { return depth_ == 0; }

 private:
  StringTracker strings_;
  int depth_;
};

// Python's NaN and Infinity become strings.
std::string strict_json(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  StringTracker strings;
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = text.substr(at);
    const bool in_string = strings.take(rest.front());
    if (!in_string && (rest.starts_with("NaN") || rest.starts_with("Infinity"))) {
      if (result.ends_with('-')) result.pop_back();
      const std::string_view word = rest.starts_with("NaN") ? "NaN" : "Infinity";
      result += formatted("\"{}\"", word);
      at += word.size() - 1;
    } else {
      result += rest.front();
    }
  }
  return result;
}

// The length of a comment line or Markdown fence at the start of `text`; 0 if there is none.
size_t remark_length(std::string_view text) {
  return text.starts_with("//") || text.starts_with("```") ? std::min(text.find('\n'), text.size()) : 0;
}

// Moves to the value of "traceEvents", however far in it is.
void skip_to_events(Input& input) {
  for (std::string_view head = input.peek(); !contains(head, kEventsKey); head = input.peek()) {
    if (head.size() < Input::kWindow)
      fail(Cause::kBadInput, "this trace has no traceEvents; export it again");
    input.skip(head.size() - kEventsKey.size());
  }
  input.skip(input.peek().find(kEventsKey) + kEventsKey.size());
}

// An entry of the list that CUTLASS's heuristics take. Its layout has a letter for each of A, B and D.
Product cutlass_product(const Json& entry) {
  const auto text = [&](const char* key) {
    const std::string value = scalar_text(member(entry, key));
    if (value.empty()) fail(Cause::kBadInput, "the problem has no {}; CUTLASS's format requires it", key);
    return lowercase(trimmed(value));
  };
  const auto size = [&](const char* key) { return parse_count(key, text(key), gemm::kMaxExtent); };
  const std::string layout = text("layout");
  if (layout.size() != 3 || layout.find_first_not_of("nt") != kNowhere) {
    fail(Cause::kBadInput, "layout is {}; expected t (row-major) or n for each of A, B and D",
         in_quotes(layout));
  }
  Product product = product_of(
      size("m"), size("n"), size("k"),
      {.a_k_major = layout[0] == 't', .b_k_major = layout[1] == 'n', .d_row_major = layout[2] == 't'});
  if (!member(entry, "batch_count").is_null()) product.batch = size("batch_count");
  const Json& beta = member(entry, "beta");
  if (!beta.is_null() && !beta.is_number()) {
    fail(Cause::kBadInput, "beta is {}; expected a finite number, not in quotes",
         in_quotes(scalar_text(beta)));
  }
  const bool reads_c = beta.is_number() && beta.get<double>() != 0;
  if (beta.is_number()) product.epilogue = epilogue_of(reads_c, false);
  const bool exchanged = layout[2] == 'n';
  set_recorded_types(product, text(exchanged ? "dtype_b" : "dtype_a"),
                     text(exchanged ? "dtype_a" : "dtype_b"), text("dtype_d"));
  if (is_fp8_name(product.dtype) && is_one_of(scalar_text(member(entry, "use_fast_acc")), {"true", "1"}))
    product.accumulate = "fast";
  if (reads_c && !member(entry, "dtype_c").is_null() && known_dtype(text("dtype_c")) != product.out_dtype) {
    product.obstacle = "a C of another type than D is not supported";
  }
  if (!member(entry, "operation").is_null() && text("operation") != "gemm") {
    product.obstacle = formatted("the operation {} is not supported", in_quotes(text("operation")));
  }
  return product;
}

// An object with the keys that a table has as columns, such as `tilehound shapes --json` prints.
void read_listed_object(const Json& object, Collector& collector) {
  NamedValues row;
  for (const auto& [key, value] : object.items()) row.emplace_back(key, scalar_text(value));
  const Operation* const operation = operation_of_row(row);
  std::vector<std::string> ignored;
  for (const auto& [key, value] : row) {
    const bool is_known = property_named(key) || is_result_column(key) || is_field_of(operation, key);
    if (!is_known && !value.empty()) ignored.push_back(in_quotes(key));
  }
  if (!ignored.empty()) collector.warn(formatted("ignored keys: {}", join(ignored, ", ")));
  read_listed_row(row, collector);
}

void read_object(std::string_view text, int64_t line, Collector& collector) {
  const auto has_any = [](const Json& object, std::initializer_list<const char*> keys) {
    return std::ranges::any_of(keys, [&](const char* key) { return object.contains(key); });
  };
  Json object;
  collector.attempt(line, [&] { object = parse_object(text); });
  if (object.is_null()) return;
  if (has_any(object,
              {"model_type", "architectures", "text_config", "hidden_size", "n_embd", "_class_name"})) {
    return read_model(object, collector);
  }
  collector.attempt(line, [&] {
    if (has_any(object, {"dtype_a", "dtype_b", "dtype_d"})) return collector.add(cutlass_product(object));
    if (has_any(object, {"m", "n", "k", "M", "N", "K", "shape", "op", "heads"}))
      return read_listed_object(object, collector);
    fail(Cause::kBadInput, "this object is neither a problem (m, n, k) nor a model's config (model_type)");
  });
}

}  // namespace

bool ObjectStream::find_object() {
  for (std::string_view rest = input_.peek(); !rest.empty(); rest = input_.peek()) {
    const char c = rest.front();
    if (c == '{') return true;
    if (const size_t length = remark_length(rest)) {
      input_.skip(length);
      continue;
    }
    if (!contains(" \t\n,:[]", {&c, 1})) {
      fail(Cause::kBadInput, "line {} has {}; expected a JSON object", input_.line(),
           in_quotes(rest.substr(0, rest.find('\n'))));
    }
    input_.skip(1);
    if (c == '[' && ++open_arrays_ > kMaxDepth)
      fail(Cause::kBadInput, "arrays are nested over {} deep", kMaxDepth);
    if (c == ']' && --open_arrays_ <= 0) return false;
  }
  unfinished_ |= open_arrays_ > 0;
  return false;
}

std::optional<std::string_view> ObjectStream::next() {
  if (!find_object()) return {};
  line_ = input_.line();
  object_.clear();
  ObjectEnd end;
  for (std::string_view rest = input_.peek(); !rest.empty(); rest = input_.peek()) {
    const size_t length = end.take(rest);
    object_ += rest.substr(0, length);
    input_.skip(length);
    if (end.reached()) return object_;
    if (object_.size() > kMaxObjectBytes) {
      fail(Cause::kBadInput,
           "the object on line {} is over {} MiB, too large for a config, a problem or an event", line_,
           kMaxObjectBytes >> 20);
    }
  }
  unfinished_ = true;
  return {};
}

Json parse_object(std::string_view text) {
  const auto limit_depth = [](int depth, Json::parse_event_t, Json&) {
    if (depth > kMaxDepth) fail(Cause::kBadInput, "the JSON is nested over {} deep", kMaxDepth);
    return true;
  };
  const std::string strict = strict_json(text);
  try {
    return Json::parse(strict, limit_depth, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const Json::parse_error& failure) {
    const size_t at = std::min(failure.byte, strict.size());
    const size_t from = at > 40 ? at - 40 : 0;
    std::string excerpt = strict.substr(from, at - from);
    std::ranges::replace(excerpt, '\n', ' ');
    fail(Cause::kBadInput, "the JSON is malformed at the end of {}; correct it there", in_quotes(excerpt));
  } catch (const Json::out_of_range&) {
    fail(Cause::kBadInput, "the JSON has a number too large to read; correct it");
  }
}

Json read_json_file(const std::string& path) try {
  return parse_object(read_text(path));
} catch (const Error& failure) {
  fail(Cause::kBadInput, "{}: {}", path, failure.what());
}

const Json& member(const Json& object, std::string_view key) {
  static const Json kNull;
  const auto place = object.find(key);
  return place == object.end() ? kNull : *place;
}

std::string scalar_text(const Json& value) {
  if (value.is_string()) return value.get<std::string>();
  return value.is_null() ? "" : value.is_array() ? "[...]" : value.is_object() ? "{...}" : value.dump();
}

bool is_json(std::string_view head) {
  for (head = trimmed(head); remark_length(head) > 0;) head = trimmed(head.substr(remark_length(head)));
  // "[16, 4096, 4096]" is a typed shape.
  const size_t first = head.find_first_not_of(" \t\n[");
  return first != kNowhere && (head[first] == '{' || (head[first] == ']' && first > 0));
}

void read_json(Input& input, Collector& collector) {
  // Files that were joined have one list or trace after another.
  for (std::string_view head = input.peek(); !head.empty(); head = input.peek()) {
    head.remove_prefix(std::min(head.find('{'), head.size() - 1));
    const std::string_view first = head.substr(0, ObjectEnd().take(head));
    const bool wrapped = contains(first, kEventsKey) || contains(first, "\"deviceProperties\"");
    const bool is_trace = wrapped || contains(first, "\"ph\"");
    if (wrapped) skip_to_events(input);
    ObjectStream objects(input);
    if (is_trace) {
      read_trace(objects, collector);
      for (ObjectEnd end(wrapped ? 1 : 0); !end.reached() && !input.peek().empty();)
        input.skip(end.take(input.peek()));
      continue;
    }
    while (const std::optional<std::string_view> text = objects.next())
      read_object(*text, objects.line(), collector);
    if (objects.unfinished())
      fail(Cause::kBadInput, "the JSON ends early; copy the whole file, or close its brackets");
  }
}

}  // namespace tilehound::sources
