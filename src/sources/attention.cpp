#include "sources/attention.hpp"

#include <algorithm>
#include <array>

#include "ops/attention/problem.hpp"
#include "ops/gemm/shape.hpp"
#include "ops/types.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

constexpr std::string_view kAttentionPrefix = "attention:";

// A server captures batches of up to so many single tokens. More are one prompt.
constexpr int64_t kLargestDecodeBatch = 512;
const std::vector<int64_t> kDefaultContexts = {4096};

Dtype attention_type(const std::string& name) {
  const std::string known = known_dtype(name).value_or(name);
  if (!is_one_of(known, {"f16", "bf16"})) {
    fail(Cause::kBadInput, "dtype is {}; attention takes only f16 or bf16", in_quotes(name));
  }
  return parse_dtype(known);
}

void warn_of_product_options(Collector& collector) {
  const Options& options = collector.options();
  const std::pair<const char*, bool> flags[] = {
      {"--out-dtype", !options.out_dtype.empty()},   {"--layout", !options.layout.empty()},
      {"--epilogue", !options.epilogue.empty()},     {"--scales", !options.scales.empty()},
      {"--accumulate", !options.accumulate.empty()}, {"--groups", options.groups > 0}};
  for (const auto& [flag, given] : flags) {
    if (given) collector.warn(formatted("{} is not applied to attention", flag));
  }
}

// `fields` are as attention::parse_fields takes them, but for other spellings of a type, and "calls".
void add_fields(const std::vector<std::string>& fields, Collector& collector,
                const std::string& planned_config = "") {
  const std::string& option = collector.options().dtype;
  std::string type;
  int64_t calls = 1;
  std::vector<std::string> rest;
  for (const std::string& field : fields) {
    const std::string value = field.substr(field.find('=') + 1);
    if (field.starts_with("calls=")) {
      calls = parse_count("calls", value, kMaxCalls);
    } else if (field.starts_with("dtype=") || known_dtype(field)) {
      if (!type.empty()) fail(Cause::kBadInput, "dtype is given twice");
      type = known_dtype(value).value_or(value);
    } else if (is_one_of(field.substr(0, field.find('=')), {"causal", "bottom_right", "varlen"}) &&
               is_one_of(value, {"true", "yes", "false", "no"})) {
      rest.push_back(
          formatted("{}={}", field.substr(0, field.find('=')), is_one_of(value, {"true", "yes"}) ? 1 : 0));
    } else {
      rest.push_back(field);
    }
  }
  if (!type.empty() && !option.empty() && type != option) {
    collector.warn(formatted("--dtype {} is not applied where the source states its own", option));
  }
  warn_of_product_options(collector);
  if (type.empty()) type = option.empty() ? "f16" : option;
  collector.add_attention(
      parse_problem(formatted("attention:dtype={},{}", to_string(attention_type(type)), join(rest, ","))),
      calls, planned_config);
}

constexpr std::string_view kSizeColumns[] = {"batch", "heads", "kv_heads", "q", "kv", "d", "calls"};

// A table of both kinds of problem leaves these empty for attention.
void warn_of_product_cells(const NamedValues& row, Collector& collector) {
  for (const char* name : {"m", "k", "out_dtype", "layout", "epilogue", "scales", "groups"}) {
    if (!is_one_of(cell_named(row, name), {"", "none"}))
      collector.warn(formatted("{} is not applied to attention", name));
  }
}

struct Heads {
  int64_t heads;
  int64_t kv_heads;
  int size;
};

// Published figures refer to these two by name, so their contents never change.
void add_prefill_suite(Collector& collector) {
  constexpr int64_t kTokens = 32768;
  constexpr Heads kHeads[] = {{16, 16, 128}, {32, 8, 128}, {32, 4, 128}, {32, 32, 64}, {8, 8, 256}};
  for (const auto [heads, kv_heads, size] : kHeads) {
    for (const bool causal : {false, true}) {
      for (const int64_t length : {1024, 4096, 8192, 16384, 32768}) {
        collector.add_attention(attention::make_problem({kTokens / length,
                                                         heads,
                                                         kv_heads,
                                                         length,
                                                         length,
                                                         {Dtype::kBf16, size},
                                                         attention::make_mask(causal)}),
                                1);
      }
    }
  }
}

void add_decode_suite(Collector& collector) {
  for (const int64_t batch : {1, 4, 16, 64}) {
    for (const int64_t keys : {4096, 8192, 16384, 32768}) {
      collector.add_attention(attention::make_problem({batch, 32, 8, 1, keys, {Dtype::kBf16, 128}}), 1);
    }
  }
}

// A window of 0 is none.
std::vector<attention::Shape> shapes_of_layer(attention::Shape layer, bool decoder, int64_t window,
                                              Collector& collector) {
  const std::vector<int64_t>& contexts = collector.options().contexts;
  std::vector<attention::Shape> shapes;
  for (const int64_t tokens : collector.token_counts()) {
    if (!decoder || tokens > kLargestDecodeBatch) {
      attention::Shape& prompt = shapes.emplace_back(layer);
      prompt.queries = prompt.keys = tokens;
      prompt.mask = attention::make_mask(decoder, window);
      continue;
    }
    for (const int64_t context : contexts.empty() ? kDefaultContexts : contexts) {
      attention::Shape& step = shapes.emplace_back(layer);
      step.batch = tokens;
      step.queries = 1;
      step.keys = window > 0 ? std::min(context, window) : context;  // The cache keeps no more.
    }
  }
  return shapes;
}

}  // namespace

bool is_typed_attention(std::string_view text) {
  return lowercase(trimmed(text).substr(0, kAttentionPrefix.size())) == kAttentionPrefix;
}

void read_typed_attention(std::string_view text, Collector& collector) {
  const std::string lower = lowercase(trimmed(text).substr(kAttentionPrefix.size()));
  std::vector<std::string> fields;
  for (const std::string_view field : words(lower, ",;")) {
    const size_t equals = field.find('=');
    fields.emplace_back(trimmed(field.substr(0, equals)));
    if (equals != kNowhere) fields.back() += formatted("={}", trimmed(field.substr(equals + 1)));
  }
  add_fields(fields, collector);
}

bool is_attention_column(std::string_view name) {
  const std::string key = column_key(name);
  return std::ranges::count(kSizeColumns, key, column_key) > 0 ||
         is_one_of(key, {"mask", "causal", "window", "before", "after", "bottomright", "lengths", "varlen"});
}

bool has_attention_columns(const std::vector<std::string>& names) {
  return std::ranges::all_of(std::array{"heads", "q", "d"}, [&](const char* name) {
    return std::ranges::count(names, name, column_key) > 0;
  });
}

bool is_attention_row(const NamedValues& row) {
  const std::string op = cell_named(row, "op");
  return op == "attention" || (op.empty() && !(cell_named(row, "heads") + cell_named(row, "q")).empty() &&
                               cell_named(row, "n").empty() && cell_named(row, "shape").empty());
}

void read_attention_row(const NamedValues& row, const std::string& planned_config, Collector& collector) {
  if (const std::string reason = cell_named(row, "unsupported"); !reason.empty()) {
    return collector.add_unsupported({{{"op", "attention"}}, 1, reason});
  }
  std::vector<std::string> fields;
  for (const std::string_view name : kSizeColumns) {
    const std::string value = cell_named(row, name);
    if (!value.empty()) fields.push_back(formatted("{}={}", name, parse_count(name, value, kMaxCalls)));
  }
  if (const std::string window = cell_named(row, "window"); !is_one_of(window, {"", "0", "none"})) {
    fields.push_back(formatted("window={}", parse_count("window", window, kMaxLength)));
  }
  if (const std::string dtype = cell_named(row, "dtype"); !dtype.empty()) fields.push_back("dtype=" + dtype);
  const auto add_flag = [&](const char* column, const char* flag, std::initializer_list<std::string_view> on,
                            std::initializer_list<std::string_view> off) {
    const std::string value = cell_named(row, column);
    if (is_one_of(value, on)) {
      fields.emplace_back(flag);
    } else if (!value.empty() && !is_one_of(value, off)) {
      fail(Cause::kBadInput, "{} is {}; expected {} or {}", column, in_quotes(value), *on.begin(),
           *off.begin());
    }
  };
  for (const char* flag : {"causal", "bottom_right", "varlen"})
    add_flag(flag, flag, {"true", "yes", "1"}, {"false", "no", "0"});
  for (const char* side : {"before", "after"}) {
    if (const std::string keys = cell_named(row, side); !is_one_of(keys, {"", "none"}))
      fields.push_back(formatted("{}={}", side, keys == "0" ? 0 : parse_count(side, keys, kMaxLength)));
  }
  add_flag("lengths", "varlen", {"variable"}, {"equal"});
  const std::string mask = cell_named(row, "mask");
  for (const std::string_view word : words(mask, " ,;")) {
    if (word != "none") fields.emplace_back(word);
  }
  warn_of_product_cells(row, collector);
  add_fields(fields, collector, planned_config);
}

bool read_attention_suite(std::string_view name, Collector& collector) {
  if (!is_one_of(name, {"attention", "attention-decode"})) return false;
  if (const std::string& dtype = collector.options().dtype; !is_one_of(dtype, {"", "bf16"})) {
    collector.warn(formatted("--dtype {} is not applied where the source states its own", dtype));
  }
  warn_of_product_options(collector);
  name == "attention" ? add_prefill_suite(collector) : add_decode_suite(collector);
  return true;
}

void read_model_attention(const ModelConfig& model, Collector& collector) {
  if (model.attention_layers == 0) return;
  const Options& options = collector.options();
  const std::string dtype = options.dtype.empty() ? known_dtype(model.dtype).value_or("f16") : options.dtype;
  const int64_t heads = model.heads / options.tensor_parallel;
  const int64_t kv_heads = std::max<int64_t>(model.kv_heads / options.tensor_parallel, 1);
  const attention::Shape layer{
      .heads = heads,
      .kv_heads = kv_heads,
      .queries = 1,
      .keys = 1,
      .kind = {dtype == "bf16" ? Dtype::kBf16 : Dtype::kF16, static_cast<int>(model.head_dim)}};

  std::string obstacle = attention::unsupported(layer);
  if (!is_one_of(dtype, {"f16", "bf16"})) obstacle = formatted("{} attention is not supported", dtype);
  if (model.latent.kv_rank > 0) obstacle = "low-rank attention is not supported";
  if (!obstacle.empty()) {
    return collector.add_unsupported({{{"op", "attention"},
                                       {"heads", heads},
                                       {"kv_heads", kv_heads},
                                       {"d", model.head_dim},
                                       {"dtype", dtype}},
                                      model.attention_layers,
                                      obstacle});
  }

  for (const std::string& remark : model.attention_remarks) collector.warn(remark);
  const std::pair<int64_t, int64_t> groups[] = {{model.attention_layers - model.window_layers, 0},
                                                {model.window_layers, model.window}};
  for (const auto& [layers, window] : groups) {
    if (layers == 0) continue;
    for (const attention::Shape& shape :
         shapes_of_layer(layer, !model.architecture.encoder, window, collector)) {
      collector.add_attention(attention::make_problem(shape), layers);
    }
  }
}

}  // namespace tilehound::sources
