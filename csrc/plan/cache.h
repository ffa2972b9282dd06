// Remembers the planner's choices. Each thread has its own, so a call takes no lock.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "plan/plan.h"

namespace qgemm {

class PlanCache {
 public:
  static constexpr size_t kMostPlans = 1 << 16;  // a server meets a new M with most batches

  // The plan stays valid until this thread's next call. `context` tells devices apart.
  static const Plan& get(const Problem& problem, int context, const Device& device) {
    Own& mine = own();
    if (mine.pin_version != pin_version_ || mine.plans.size() == kMostPlans) {
      const std::lock_guard lock(pin_mutex_);
      mine = {{}, pin_, pin_version_};
    }
    const Key key{problem.key(), context};
    auto found = mine.plans.find(key);
    if (found == mine.plans.end()) {
      found = mine.plans.emplace(key, choose(problem, device, mine.pin)).first;
    }
    return found->second;
  }

  // Holds for every thread.
  static void pin(const Pin& pin) {
    const std::lock_guard lock(pin_mutex_);
    pin_ = pin;
    ++pin_version_;
  }

 private:
  using Key = std::pair<decltype(Problem().key()), int>;

  struct Own {
    std::map<Key, Plan> plans;
    Pin pin;
    int pin_version = 0;
  };

  static Own& own() {
    thread_local Own mine;
    return mine;
  }

  static inline std::mutex pin_mutex_;
  static inline Pin pin_;
  static inline std::atomic<int> pin_version_{0};
};

}  // namespace qgemm
