// Threads of XLA's pool that help one leading thread with its tasks.
//
// The pool may be busy, so a barrier could wait for ever. Instead each task goes to whoever claims it first, and the
// leader waits only for tasks that have begun. With no helpers at all it does every task itself.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

namespace jaxdrift {

class Helpers {
 public:
  explicit Helpers(int threads) : claims_(threads) {}

  int threads() const { return int(claims_.size()); }

  // The leader calls this, and task(k) has run for each thread's number k when it returns.
  void each(const std::function<void(int)>& task) {
    task_ = &task;
    unfinished_ = threads();
    claim_all(0, ++turn_);
    while (unfinished_ > 0) std::this_thread::yield();
  }

  // Each other thread calls this with its number, and returns once it is dismissed.
  void help(int number) {
    for (int64_t seen = 0; !dismissed_; std::this_thread::yield()) {
      if (const int64_t turn = turn_; turn != seen) claim_all(number, seen = turn);
    }
  }

  void dismiss() { dismissed_ = true; }

 private:
  // A thread begins with the task of its own number, whose cells are likely to be in its cache.
  void claim_all(int first, int64_t turn) {
    for (int k = 0; k < threads(); ++k) {
      const int task = (first + k) % threads();
      if (int64_t before = turn - 1; claims_[task].turn.compare_exchange_strong(before, turn)) {
        (*task_)(task);
        --unfinished_;
      }
    }
  }

  struct alignas(64) Claim {
    std::atomic<int64_t> turn{0};
  };
  std::vector<Claim> claims_;
  const std::function<void(int)>* task_ = nullptr;
  alignas(64) std::atomic<int64_t> turn_{0};
  std::atomic<bool> dismissed_{false};
  alignas(64) std::atomic<int> unfinished_{0};
};

}  // namespace jaxdrift
