#include "ops/gemm/packer.hpp"

#include <map>
#include <mutex>

#include "gpu/handles.hpp"
#include "jit/compiler.hpp"
#include "ops/gemm/packing.hpp"
#include "ops/workbench.hpp"

namespace tilehound::gemm {
namespace {

using packed::Format;

constexpr int kHost = -1;
constexpr double kLargestLosslessShare = 0.8;
// A tile reaches its list of exceptions with 32 bits, which count words.
constexpr i64 kMaxLosslessBytes = i64{4} << 32;

struct PackingKernels {
  explicit PackingKernels(int ordinal) : context(ordinal) {
    const jit::CubinPtr cubin = jit::compile(check_program("packed/arrays.cuh", gpu::query_device(ordinal)));
    const gpu::InsideContext inside(context.get());
    module = gpu::load_module(cubin->image);
  }

  gpu::Context context;
  gpu::Module module;
};

// Never unloaded: a graph may hold one of them.
const PackingKernels& packing_kernels(int ordinal) {
  static std::mutex mutex;
  static auto& loaded = *new std::map<int, PackingKernels>;
  const std::lock_guard lock(mutex);
  return loaded.try_emplace(ordinal, ordinal).first->second;
}

int read_group(const tilehound_pack_args& args, Format format) {
  const int least = packed::Layout(format).group;
  if (!packed::is_int4(format))
    return format == Format::kE4m3Blocks ? packed::kScaleSquare : std::max(least, 1);
  if (args.group < 1 || (args.group < args.k && args.group % least != 0))
    fail(Cause::kBadInput, "group is {}; this format needs a multiple of {}, or all of K", args.group, least);
  return static_cast<int>(std::min(args.group, args.k));
}

const char* scale_fault(Format format) {
  if (format == Format::kMxfp4) return "a byte above 128, which needs TILEHOUND_PACKED_MXFP4_WIDE";
  if (format == Format::kNvfp4) return "negative or NaN";
  return packed::is_int4(format) ? "not finite, or is 2^26 or more" : "not finite";
}

}  // namespace

Packer::Packer(const tilehound_pack_args* given, CUstream stream)
    : args_(read_struct(given, tilehound_default_pack_args(), sizeof(tilehound_pack_args),
                        "tilehound_pack_args")),
      stream_(stream) {
  arrays_.format = read_format(args_.format, "format");
  if (arrays_.format == Format::kDense)
    fail(Cause::kBadInput, "format is 0; expected a TILEHOUND_PACKED_ constant");
  if (args_.gpu < kHost)
    fail(Cause::kBadInput, "gpu is {}; expected an ordinal, or -1 for the host", args_.gpu);
  arrays_.matrices = read_extent(args_.matrices, "matrices", kMaxExtent);
  arrays_.n = read_extent(args_.n, "n", kMaxExtent);
  arrays_.k = read_extent(args_.k, "k", kMaxExtent);
  const double elements = 1.0 * arrays_.matrices * arrays_.n * arrays_.k;
  if (elements == 0 || elements >= static_cast<double>(kMaxSpanBytes) / 4) {
    fail(Cause::kBadInput, "the weight is {} x {} x {}; expected from 1 to 2^38 elements", args_.matrices,
         args_.n, args_.k);
  }
  if (packed::is_int4(arrays_.format)) {
    arrays_.type = read_type(args_.scale_type, "scale_type");
    if (size_of(arrays_.type) != 2)
      fail(Cause::kBadInput, "scale_type is {}; int4 needs f16 or bf16", to_string(arrays_.type));
  }
  arrays_.group = read_group(args_, arrays_.format);
  arrays_.codes = args_.codes;
  arrays_.scales = args_.scales;
  arrays_.zeros = args_.zeros;
  arrays_.row_scales = args_.row_scales;
  arrays_.packed = args_.packed;
}

// With Purpose::kQuery, they may be null.
void Packer::check_arrays(Purpose purpose) const {
  const auto check = [&](const void* array, const char* name, bool used, int alignment) {
    if (used) return check_pointer(array, name, alignment, purpose);
    if (array != nullptr)
      fail(Cause::kBadInput, "{} is set, but the format {} has none", name, to_string(arrays_.format));
  };
  const packed::Layout layout = arrays_.layout();
  check(args_.codes, "codes", true, arrays_.code_bytes());
  check(args_.scales, "scales", layout.group > 0, arrays_.scale_bytes());
  check(args_.zeros, "zeros", layout.zeros, 1);
  check(args_.row_scales, "row_scales", layout.row_scales, sizeof(float));
}

void Packer::check_room(size_t bytes) const {
  check_pointer(args_.packed, "packed", 16, Purpose::kLaunch);
  if (args_.packed_bytes < bytes)
    fail(Cause::kBadInput, "packed_bytes is {}; this weight takes {}", args_.packed_bytes, bytes);
}

tilehound_packed_size Packer::measure() const {
  check_arrays(args_.codes == nullptr ? Purpose::kQuery : Purpose::kLaunch);
  const packed::Survey survey = args_.codes == nullptr ? packed::Survey{} : run(Pass::kSurvey);
  if (survey.first_fault != packed::Survey::kSound) report(survey.first_fault);
  const i64 bytes = arrays_.bytes() + static_cast<i64>(ceil_div<u64>(survey.listed, 4)) * 16;
  const double dense_bytes = 2.0 * arrays_.matrices * arrays_.n * arrays_.k;
  const bool shrinks =
      arrays_.format != Format::kLossless ||
      (static_cast<double>(bytes) <= kLargestLosslessShare * dense_bytes && bytes < kMaxLosslessBytes);
  return {.bytes = static_cast<size_t>(bytes),
          .matrix_bytes = static_cast<size_t>(arrays_.bytes() / arrays_.matrices),
          .shrinks = static_cast<int32_t>(shrinks)};
}

void Packer::pack() const {
  check_arrays(Purpose::kLaunch);
  const size_t bytes = measure().bytes;
  if (arrays_.format == Format::kLossless && bytes >= kMaxLosslessBytes)
    throw Refusal(TILEHOUND_UNSUPPORTED,
                  formatted("the weight takes {} bytes; lossless ones must be under 16 GiB", bytes));
  check_room(bytes);
  run(Pass::kPack);
}

void Packer::unpack() const {
  check_arrays(Purpose::kQuery);
  check_room(arrays_.bytes());
  run(Pass::kUnpack);
}

packed::Survey Packer::run(Pass pass) const {
  const i64 items = pass == Pass::kUnpack ? i64{arrays_.matrices} * arrays_.n * arrays_.k : arrays_.tiles();
  if (args_.gpu != kHost) return run_on_gpu(pass, items);
  packed::Survey survey;
  packed::Arrays arrays = arrays_;
  arrays.survey = &survey;
  for (i64 item = 0; item < items; ++item) {
    if (pass == Pass::kSurvey) packed::ArraySource(arrays, item).survey();
    if (pass == Pass::kPack) arrays.write(arrays.packed, packed::ArraySource(arrays, item));
    if (pass == Pass::kUnpack) packed::unpack_element(arrays, item);
  }
  return survey;
}

packed::Survey Packer::run_on_gpu(Pass pass, i64 items) const {
  constexpr unsigned kThreads = 128;
  constexpr std::array kNames = {"survey_tiles", "pack_tiles", "unpack_elements"};
  const PackingKernels& kernels = packing_kernels(args_.gpu);
  const gpu::InsideContext inside(kernels.context.get());
  packed::Survey survey;
  packed::Arrays arrays = arrays_;
  const auto launch = [&] {
    gpu::launch(gpu::function(kernels.module, kNames.at(static_cast<size_t>(pass))),
                static_cast<unsigned>(ceil_div<i64>(items, kThreads)), kThreads, stream_, arrays, items);
  };
  if (pass == Pass::kUnpack) {
    launch();
    return survey;
  }
  const gpu::Driver& driver = gpu::driver();
  const gpu::Memory found = gpu::allocate(sizeof survey);
  arrays.survey = reinterpret_cast<packed::Survey*>(found.get());
  gpu::check(driver.cuMemcpyHtoDAsync(gpu::address(found.get()), &survey, sizeof survey, stream_),
             "packing a weight");
  launch();
  gpu::check(driver.cuMemcpyDtoHAsync(&survey, gpu::address(found.get()), sizeof survey, stream_),
             "packing a weight");
  gpu::check(driver.cuStreamSynchronize(stream_), "packing a weight");
  return survey;
}

void Packer::report(u64 fault) const {
  const auto element = static_cast<i64>(fault / 8);
  const i64 line = element / arrays_.k;
  const i64 row = line % arrays_.n;
  const i64 column = element % arrays_.k;
  const std::string matrix = arrays_.matrices > 1 ? formatted("{}, ", line / arrays_.n) : "";
  const i64 scale_row = arrays_.format == Format::kE4m3Blocks ? row / packed::kScaleSquare : row;
  switch (static_cast<packed::Fault>(fault % 8)) {
    case packed::Fault::kCode:
      fail(Cause::kBadInput, "the code at [{}{}, {}] is above 15; expected one 4-bit code in each byte",
           matrix, row, column);
    case packed::Fault::kNotFinite:
      fail(Cause::kBadInput, "the code at [{}{}, {}] is not finite", matrix, row, column);
    case packed::Fault::kTooDense:
      fail(Cause::kBadInput,
           "the weight is not 2:4: more than two of the four elements from [{}{}, {}] on are not zero",
           matrix, row, column);
    case packed::Fault::kScale:
      fail(Cause::kBadInput, "the scale at [{}{}, {}] is {}", matrix, scale_row, column / arrays_.group,
           scale_fault(arrays_.format));
    case packed::Fault::kZero:
      fail(Cause::kBadInput, "the zero point at [{}{}, {}] is above 15", matrix, row, column / arrays_.group);
    case packed::Fault::kRowScale:
      break;
  }
  fail(Cause::kBadInput, "the scale of row [{}{}] is not finite", matrix, row);
}

}  // namespace tilehound::gemm
