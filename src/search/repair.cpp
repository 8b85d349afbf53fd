#include "search/repair.hpp"

#include "base/error.hpp"
#include "jit/compiler.hpp"
#include "ops/problem.hpp"

namespace tilehound::search {
namespace {

// Null if this program lacks the winner's GPU, operation or family.
jit::CubinPtr compile_again(const db::Winner& winner) try {
  const std::optional<gpu::Device> device = gpu::device_called(winner.key.gpu);
  if (!device) return nullptr;
  return jit::compile(parse_problem(winner.key.problem)->program(*device, parse_config(winner.config)));
} catch (const Error& error) {
  if (error.cause() != Cause::kBadInput && error.cause() != Cause::kCompile) throw;
  return nullptr;
}

}  // namespace

bool repair(const db::Winner& damaged, db::Database& database) {
  const jit::CubinPtr cubin = compile_again(damaged);
  if (!cubin || cubin->hash != damaged.cubin_hash) {
    database.remove_winner(damaged.key);
    return false;
  }
  database.set_winner(damaged, *cubin);
  return true;
}

}  // namespace tilehound::search
