// The CUDA kernels' indexing and barriers, run on CPU threads. Fresh memory holds NaN, as a GPU's may.
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "../../jaxdrift/_native/kernels/on_blocks.h"

namespace jaxdrift {
namespace {

// What every card offers a block.
constexpr int kResidentBlocks = 2, kSharedBytes = 46 * 1024;

struct Meeting {
  std::mutex lock;
  std::condition_variable everyone_is_here;
  int64_t members, arrivals = 0;
};

struct Barrier {
  Meeting* meeting;

  void operator()() const {
    std::unique_lock<std::mutex> held(meeting->lock);
    const int64_t everyone = (meeting->arrivals++ / meeting->members + 1) * meeting->members;
    if (meeting->arrivals == everyone) meeting->everyone_is_here.notify_all();
    meeting->everyone_is_here.wait(held, [&] { return meeting->arrivals >= everyone; });
  }
};

using Team = ThreadBlock<Barrier>;

template <class T>
using Kernel = void (*)(const Team&, int, const Launch&, const Batch<T>&, T*, T*);

template <class T>
ffi::Error launch_on_threads(Kernel<T> kernel, const Launch& launch, const Batch<T>& batch, int count) {
  std::vector<T> global(launch.blocks * launch.global_size_per_block(), NAN);
  for (int block = 0; block < launch.blocks; ++block) {
    std::vector<T> shared(launch.shared_size(), NAN);
    Meeting meeting;
    meeting.members = count;
    std::vector<double> partial_sums(count, NAN);
    std::vector<std::thread> threads;
    for (int index = 0; index < count; ++index) {
      threads.emplace_back([&, index] {
        kernel({index, count, partial_sums.data(), {&meeting}}, block, launch, batch, shared.data(), global.data());
      });
    }
    for (std::thread& thread : threads) thread.join();
  }
  return ffi::Error::Success();
}

ffi::Error on_threads(ffi::RemainingArgs arguments, ffi::RemainingRets results, Settings settings) {
  return dispatch({arguments, results, settings}, [&](auto rule, auto mode, const auto& batch) {
    using Rule = decltype(rule);
    using T = std::remove_pointer_t<decltype(batch.snapshots)>;
    constexpr Mode kMode = decltype(mode)::value;
    const Launch launch = plan_launch(settings, batch, Step<Rule, T>::footprint(), kResidentBlocks, kSharedBytes);
    const Kernel<T> kernel =
        launch.on_chip ? run_block<Rule, kMode, true, T, Team> : run_block<Rule, kMode, false, T, Team>;
    return launch_on_threads(kernel, launch, batch, settings.threads);
  });
}

}  // namespace
}  // namespace jaxdrift

JAXDRIFT_EXPORT(jaxdrift::on_threads, );
