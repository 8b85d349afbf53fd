#include <algorithm>
#include <functional>

#include "base/error.hpp"
#include "base/files.hpp"
#include "commands.hpp"
#include "evolve/adopt.hpp"
#include "gpu/driver.hpp"
#include "inputs.hpp"
#include "jit/compiler.hpp"
#include "ops/operation.hpp"
#include "policy/policy.hpp"
#include "vendor/cublas.hpp"

namespace tilehound::cli {
namespace {

std::string gpu_description(const gpu::Device& device) {
  constexpr int kKiB = 1 << 10;
  constexpr int kMiB = 1 << 20;
  return formatted(
      "{}: {}, {} SMs, {} MiB of memory, {} MiB of L2, {} KiB of shared memory a block ({} an SM), "
      "{:.0f} TFLOP/s and {:.0f} GB/s at peak, clusters[] = {{{}}}",
      device.name, gpu::architecture(device), device.sms, device.memory_bytes / kMiB, device.l2_bytes / kMiB,
      device.shared_per_block / kKiB, device.shared_per_sm / kKiB, device.peak_flops / 1e12,
      device.peak_bandwidth / 1e9, join(device.clusters, ", "));
}

std::string database_description(const Arguments& arguments) {
  const std::string path = arguments.database.string();
  const auto database = open_existing(arguments);
  if (!database) fail(Cause::kUnavailable, "{} does not exist yet; `tilehound tune` creates it", path);
  database->check_cubins();
  return formatted("{}: a {} with {}", path, database->is_pack() ? "pack" : "database",
                   winner_count_text(*database));
}

std::string families_description() {
  std::vector<const Family*> all = builtin_families();
  const auto refuse = [](std::string_view damage) { fail(Cause::kStorage, "{}", damage); };
  std::ranges::copy(evolve::load_adopted_families(refuse), std::back_inserter(all));
  return join(all, ", ", [](const Family* family) {
    return formatted("{} (source {})", family->name, family->headers->hash);
  });
}

std::string cache_description() {
  std::error_code ignored;
  std::filesystem::path nearest = cache_folder();
  while (nearest.has_relative_path() && !std::filesystem::exists(nearest, ignored))
    nearest = nearest.parent_path();
  if (!std::filesystem::is_directory(nearest, ignored))
    fail(Cause::kStorage, "{} is not a folder; set XDG_CACHE_HOME to one", nearest.string());
  return cache_folder().string();
}

std::string policy_description() {
  policy::default_policy();  // Throws if it is damaged.
  std::error_code ignored;
  return std::filesystem::exists(policy::default_path(), ignored) ? policy::default_path().string()
                                                                  : "the shipped one";
}

}  // namespace

Exit doctor_command(const Arguments& arguments) {
  Listing listing{.columns = {{"item"}, {"status"}, {"detail"}}};
  Exit exit = Exit::kDone;
  const auto examine = [&](const std::string& item, const std::function<std::string()>& describe) {
    std::string status = "ok";
    std::string detail;
    try {
      detail = describe();
    } catch (const Error& error) {
      const bool missing =
          error.cause() == Cause::kUnavailable && dynamic_cast<const TooNewForDriver*>(&error) == nullptr;
      status = missing ? "missing" : "broken";
      detail = error.what();
      if (!missing) exit = Exit::kFailed;
    }
    listing.lines.push_back({item, status, detail});
    listing.rows.push_back({{"item", item}, {"status", status}, {"detail", detail}});
  };

  examine("tilehound", [] { return TILEHOUND_VERSION; });
  examine("families", families_description);
  examine("driver", gpu::driver_version);
  examine("gpu", [&] { return gpu_description(gpu::query_device(arguments.device)); });
  examine("compiler", [] { return formatted("{}, {}", jit::compiler_version(), jit::compiler_path()); });
  examine("baselines", vendor::cublas_version);
  for (const Operation* operation : operations()) {
    if (operation->vendor_version != nullptr)
      examine(formatted("{} baseline", operation->title), operation->vendor_version);
  }
  examine("cache", cache_description);
  examine("policy", policy_description);
  examine("database", [&] { return database_description(arguments); });
  print(listing, arguments.format);
  return exit;
}

}  // namespace tilehound::cli
