// Ctrl-C during a long loop. Python looks at its signals only between its own instructions, so a loop must look too.
#pragma once

#include <signal.h>

#include <atomic>
#include <mutex>

#include "team.h"

namespace jaxdrift {

// While any of these lives, SIGINT sets a flag on its way to Python's handler.
class InterruptWatch {
 public:
  // Python turns this off where the program has a handler of its own, which may want the work to go on.
  static inline std::atomic<bool> is_wanted{false};

  InterruptWatch() {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (watches_++ > 0) return;
    was_raised_ = false;
    sigaction(SIGINT, nullptr, &before_);
    if (!is_wanted || (before_.sa_flags & SA_SIGINFO)) return;
    if (before_.sa_handler == SIG_DFL || before_.sa_handler == SIG_IGN || before_.sa_handler == note) return;
    struct sigaction ours = before_;
    ours.sa_handler = note;
    pass_on_ = before_.sa_handler;
    sigaction(SIGINT, &ours, nullptr);
  }

  InterruptWatch(const InterruptWatch&) = delete;

  ~InterruptWatch() {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (--watches_ > 0) return;
    struct sigaction now;
    sigaction(SIGINT, nullptr, &now);
    if (now.sa_handler == note) sigaction(SIGINT, &before_, nullptr);
  }

  bool was_raised() const { return was_raised_; }

 private:
  static void note(int signal) {
    // Python must know first, or it could report the stopped loop as an error.
    pass_on_(signal);
    was_raised_ = true;
  }

  static inline std::mutex mutex_;
  static inline int watches_ = 0;
  static inline struct sigaction before_;
  static inline void (*pass_on_)(int);
  static inline std::atomic<bool> was_raised_{false};
};

// The thread that leads a loop on a CPU. `watch` is null for a loop that will soon be over anyway.
struct Leader : OneThread {
  const InterruptWatch* watch;

  bool must_stop() const { return watch && watch->was_raised(); }

  // It looks up from its work several times in a second.
  int next_pause(int done, int until, int64_t cells) const {
    return watch ? done + int(smaller<int64_t>(until - done, 1 + (int64_t{1} << 28) / cells)) : until;
  }
};

}  // namespace jaxdrift
