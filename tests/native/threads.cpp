// The CUDA kernels' indexing and barriers, run on CPU threads. Fresh memory holds NaN, as a GPU's may.
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "../../jaxdrift/_kernels/on_blocks.h"

namespace jaxdrift {
namespace {

// An odd number of threads, fewer blocks than games, and a chip that holds lines but not planes.
constexpr int kThreads = 3, kBlocks = 2, kSharedBytes = 8192;

struct Meeting {
  std::mutex lock;
  std::condition_variable everyone_is_here;
  int64_t arrivals = 0;
};

struct Barrier {
  Meeting* meeting;

  void operator()() const {
    std::unique_lock<std::mutex> held(meeting->lock);
    const int64_t everyone = (meeting->arrivals++ / kThreads + 1) * kThreads;
    if (meeting->arrivals == everyone) meeting->everyone_is_here.notify_all();
    meeting->everyone_is_here.wait(held, [&] { return meeting->arrivals >= everyone; });
  }
};

using Team = ThreadBlock<Barrier>;

template <class T>
using Kernel = void (*)(const Team&, int, const Launch&, const Batch<T>&, T*, T*);

template <class T>
ffi::Error launch_on_threads(Kernel<T> kernel, const Batch<T>& batch, Footprint footprint, Mode mode) {
  const Launch launch = plan_launch(batch, footprint, mode, kBlocks, kSharedBytes);
  std::vector<T> global(launch.blocks * launch.global_size_per_block(), NAN);
  for (int block = 0; block < launch.blocks; ++block) {
    std::vector<T> shared(launch.shared_size(), NAN);
    Meeting meeting;
    double partial_sums[kThreads];
    std::vector<std::thread> threads;
    for (int index = 0; index < kThreads; ++index) {
      threads.emplace_back([&, index] {
        kernel({index, kThreads, partial_sums, {&meeting}}, block, launch, batch, shared.data(), global.data());
      });
    }
    for (std::thread& thread : threads) thread.join();
  }
  return ffi::Error::Success();
}

ffi::Error on_threads(ffi::RemainingArgs arguments, ffi::RemainingRets results, Settings settings) {
  return dispatch({arguments, results, settings}, [](auto rule, auto mode, const auto& batch) {
    using Rule = decltype(rule);
    using T = std::remove_pointer_t<decltype(batch.snapshots)>;
    constexpr Mode kMode = decltype(mode)::value;
    constexpr Footprint kFootprint = Step<Rule, T>::footprint();
    const bool on_chip = plan_launch(batch, kFootprint, kMode, kBlocks, kSharedBytes).on_chip;
    const Kernel<T> kernel = on_chip ? run_block<Rule, kMode, true, T, Team> : run_block<Rule, kMode, false, T, Team>;
    return launch_on_threads(kernel, batch, kFootprint, kMode);
  });
}

}  // namespace
}  // namespace jaxdrift

JAXDRIFT_EXPORT(jaxdrift::on_threads, );
