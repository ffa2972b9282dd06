// Remembers one planner's choices. Each thread has its own, so a call takes no lock.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <utility>

namespace qgemm {

// `choose` and `describe` are those of the Problem's namespace.
template <class Problem, class Plan, class Pin>
class PlanCache {
 public:
  static constexpr size_t kMostPlans = 1 << 16;  // a server meets a new M with most batches

  // The plan stays valid until this thread's next call. `traits_of(device)` is asked for a new one.
  template <class Traits>
  static const Plan& get(const Problem& problem, int device, Traits traits_of) {
    Own& mine = own();
    if (mine.pin_version != pin_version_ || mine.plans.size() == kMostPlans) {
      const std::lock_guard lock(pin_mutex_);
      mine = {{}, {}, pin_, pin_version_};
    }
    const Key key{problem.key(), device};
    auto found = mine.plans.find(key);
    if (found == mine.plans.end()) {
      found = mine.plans.emplace(key, choose(problem, traits_of(device), mine.pin)).first;
    }
    mine.recent[1] = std::exchange(mine.recent[0], &found->second);
    return found->second;
  }

  // Holds for every thread.
  static void pin(const Pin& pin) {
    const std::lock_guard lock(pin_mutex_);
    pin_ = pin;
    ++pin_version_;
  }

  // This thread's last plan, or the one before it, in words.
  static std::string last(bool before) {
    const Plan* const plan = own().recent[before];
    return plan ? describe(*plan) : "";
  }

 private:
  using Key = std::pair<decltype(Problem().key()), int>;

  struct Own {
    std::map<Key, Plan> plans;
    const Plan* recent[2] = {};  // the last first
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
