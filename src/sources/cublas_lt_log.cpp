// What cuBLASLt writes under CUBLASLT_LOG_LEVEL=2 or more: a line for each call, such as
//   [time][cublasLt][thread][Trace][cublasLtMatmul] A=0X7F Adesc=[type=R_16BF rows=64 cols=8 ld=64] ...
//   beta=0 ...
// Fields at their default are left out.
#include "sources/logs.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

constexpr std::string_view kTraceMark = "[Trace][cublasLt";

// The value of `key` in "a=1 b=2". Keys are given with their '='.
std::string_view lt_field(std::string_view fields, std::string_view key, std::string_view otherwise = {}) {
  for (size_t at = fields.find(key); at != kNowhere; at = fields.find(key, at + 1)) {
    if (at > 0 && fields[at - 1] != ' ') continue;
    const std::string_view rest = fields.substr(at + key.size());
    return rest.substr(0, rest.find(' '));
  }
  return otherwise;
}

struct LtMatrix {
  std::string_view type;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t batch = 1;
  bool row_major = false;
  bool strided = true;  // Neither in a tiled order nor behind an array of pointers.
};

std::optional<LtMatrix> lt_matrix(std::string_view call, std::string_view opening) {
  const std::string_view fields = between(call, opening, ']').value_or("");
  const std::optional<int64_t> rows = plain_number(lt_field(fields, "rows="));
  const std::optional<int64_t> columns = plain_number(lt_field(fields, "cols="));
  const std::optional<int64_t> batch = plain_number(lt_field(fields, "batchCount=", "1"));
  if (!rows || !columns || !batch) return {};
  const std::string_view order = lt_field(fields, "order=", "ORDER_COL");
  const bool row_major = order.ends_with("ROW");
  const std::string_view batch_mode = lt_field(fields, "batchMode=", "0");
  return LtMatrix{
      lt_field(fields, "type=", "R_32F"),
      *rows,
      *columns,
      *batch,
      row_major,
      (row_major || order.ends_with("COL")) && (batch_mode == "0" || batch_mode.ends_with("STRIDED"))};
}

void set_lt_epilogue(Product& product, std::string_view name, bool reads_c, bool d_row_major) {
  if (name.starts_with("EPILOGUE_")) name.remove_prefix(9);
  if (!is_one_of(name, {"DEFAULT", "BIAS", "RELU", "RELU_BIAS", "GELU", "GELU_BIAS"})) {
    product.epilogue = lowercase(name);
    std::erase_if(product.epilogue, [](char c) { return (c < 'a' || c > 'z') && c != '_'; });
    product.obstacle = formatted("the epilogue {} is not supported", in_quotes(product.epilogue));
    return;
  }
  const bool bias = name.ends_with("BIAS");
  product.epilogue = epilogue_of(reads_c, bias);
  if (name.starts_with("RELU")) add_step(product, "relu");
  if (name.starts_with("GELU")) add_step(product, "gelu_tanh");
  if (bias && d_row_major) product.obstacle = "a bias for each row of the output is not supported";
}

// The modes are those of the product's own A and B.
void set_lt_scales(Product& product, std::string_view a, std::string_view b) {
  if (a == "SCALAR_32F" && b == a) {
    product.scales = "tensor";
  } else if (a == "OUTER_VEC_32F" && b == a) {
    product.scales = "row";
  } else if (a == "VEC128_32F" && b == "BLK128x128_32F") {
    product.scales = "block";
  } else {
    product.obstacle = formatted("the scales {} with {} are not supported", in_quotes(a), in_quotes(b));
  }
}

// Nothing if the line was cut or mixed with another.
std::optional<Product> lt_product(std::string_view call) {
  const std::optional<LtMatrix> a = lt_matrix(call, " Adesc=[");
  const std::optional<LtMatrix> b = lt_matrix(call, " Bdesc=[");
  const std::optional<LtMatrix> d = lt_matrix(call, " Ddesc=[");
  const std::optional<std::string_view> compute = between(call, " computeDesc=[", ']');
  const std::optional<std::string_view> beta = between(call, " beta=", ' ');
  if (!a || !b || !d || !compute || !beta) return {};

  const bool transpose_a = lt_field(*compute, "transa=", "OP_N") != "OP_N";
  const bool transpose_b = lt_field(*compute, "transb=", "OP_N") != "OP_N";
  const int64_t k = transpose_a ? a->rows : a->columns;
  if (k != (transpose_b ? b->columns : b->rows)) return {};
  Product product = product_of(d->rows, d->columns, k,
                               {.a_k_major = transpose_a != a->row_major,
                                .b_k_major = transpose_b == b->row_major,
                                .d_row_major = d->row_major});
  product.batch = d->batch;
  // A beta in device memory is logged as its address, if at all.
  const bool reads_c = !beta->starts_with("0X") && !beta->starts_with("0x") &&
                       beta->substr(0, beta->find('e')).find_first_of("123456789") != kNowhere;
  set_lt_epilogue(product, lt_field(*compute, "epilogue=", "DEFAULT"), reads_c, d->row_major);
  std::pair types(a->type, b->type);
  std::pair modes(lt_field(*compute, "aScaleMode=", "SCALAR_32F"),
                  lt_field(*compute, "bScaleMode=", "SCALAR_32F"));
  if (!d->row_major) {
    std::swap(types.first, types.second);
    std::swap(modes.first, modes.second);
  }
  set_recorded_types(product, types.first, types.second, d->type);
  if (is_fp8_name(product.dtype)) {
    set_lt_scales(product, modes.first, modes.second);
    product.accumulate = lt_field(*compute, "fastAccumulationFlag=", "0") == "0" ? "accurate" : "fast";
  }
  set_recorded_compute(product, lt_field(*compute, "computeType=", ""));
  if (!a->strided || !b->strided || !d->strided) {
    product.obstacle = "tiled orders and arrays of pointers are not supported";
  }
  return product;
}

}  // namespace

bool is_cublas_lt_line(std::string_view line) { return contains(line, "][cublasLt]["); }

std::vector<LoggedCall> cublas_lt_calls(std::string_view line, int64_t number) {
  std::vector<LoggedCall> calls;
  for (size_t at = line.find(kTraceMark); at != kNowhere;) {
    const size_t next = line.find(kTraceMark, at + 1);
    const std::string_view call = line.substr(at, next - at).substr(kTraceMark.size());
    at = next;
    if (call.substr(0, call.find(']')).ends_with("Matmul")) calls.push_back({number, lt_product(call)});
  }
  return calls;
}

}  // namespace tilehound::sources
