#include "ops/plans.h"

#include <torch/csrc/stable/library.h>

#include <atomic>
#include <map>
#include <mutex>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "kernels/common/device.h"

namespace qgemm::ops {
namespace {

constexpr size_t kMostPlans = 1 << 16;  // a server meets a new M with most batches

std::mutex pin_mutex;
Pin pinned;
std::atomic<int> pin_version{0};

// Each thread has its own, so a call takes no lock.
struct Cache {
  using Key = std::tuple<int, int, int, Operands, Float, bool, bool, bool, int, int, bool, int>;
  std::map<Key, Plan> plans;
  const Plan* recent[2] = {};  // the last first
  Pin pin;
  int pin_version = 0;
};
thread_local Cache cache;

void pin(std::vector<int64_t> fields) {
  fields.resize(5, Pin::kAny);
  const std::lock_guard lock(pin_mutex);
  pinned = {int(fields[0]), int(fields[1]), int(fields[2]), int(fields[3]), int(fields[4])};
  ++pin_version;
}

std::string last_plan(bool before) {
  const Plan* const plan = cache.recent[before];
  return plan ? describe(*plan) : "";
}

}  // namespace

const Plan& plan_for(const Problem& problem, int device) {
  Cache& mine = cache;
  if (mine.pin_version != pin_version || mine.plans.size() == kMostPlans) {
    const std::lock_guard lock(pin_mutex);
    mine = {{}, {}, pinned, pin_version};
  }
  const auto& [m, n, k, operands, output, promoted, aligned, plain, groups, rows, sparse] = problem;
  const Cache::Key key{m,       n,     k,      operands, output, promoted,
                       aligned, plain, groups, rows,     sparse, device};
  auto found = mine.plans.find(key);
  if (found == mine.plans.end()) {
    found = mine.plans.emplace(key, choose(problem, traits_of(device), mine.pin)).first;
  }
  mine.recent[1] = std::exchange(mine.recent[0], &found->second);
  return found->second;
}

STABLE_TORCH_LIBRARY_FRAGMENT(qgemm_hopper, library) {
  library.def("pin(int[] fields) -> ()");
  library.def("last_plan(bool before=False) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CompositeExplicitAutograd, library) {
  library.impl("pin", TORCH_BOX(&pin));
  library.impl("last_plan", TORCH_BOX(&last_plan));
}

}  // namespace qgemm::ops
