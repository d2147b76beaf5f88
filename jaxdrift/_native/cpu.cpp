// Running a batch on XLA's thread pool, a game to a thread. It is compiled once for each instruction set.
#include <atomic>
#include <cstdlib>
#include <functional>
#include <memory>

#include "abreast.h"
#include "call.h"
#include "team.h"

namespace jaxdrift {
namespace {

// Below this many cell updates, waking another thread takes longer than the work.
constexpr double kWorthAThread = 1 << 18;

// Threads claim a batch in parcels: one game, or as many copies of one loop as go abreast.
template <class Loop, class T>
class Parcels {
  using Lines = Abreast<typename Loop::LocalRule, T>;
  static constexpr bool kMayGoAbreast = Loop::kIsValue && Loop::LocalRule::kDimension == 1;

 public:
  Parcels(const Batch<T>& batch, int64_t threads) : batch_(batch), copies_(batch.games / batch.loops) {
    if (kMayGoAbreast && Lines::suits(batch) && copies_ >= threads * kLanes<T>) width_ = kLanes<T>;
  }

  ffi::Error work() {
    const size_t numbers =
        greater(Loop::working_size(batch_) + Loop::tape_size(batch_), width_ > 1 ? Lines::working_size(batch_) : 0);
    const size_t bytes = (numbers * sizeof(T) + 63) / 64 * 64;
    const std::unique_ptr<T, void (*)(void*)> memory(static_cast<T*>(std::aligned_alloc(64, bytes)), std::free);
    if (!memory) return out_of_memory(bytes);
    for (int64_t parcel, copy; parcel = claimed_++, (copy = parcel / batch_.loops * width_) < copies_;) {
      const int64_t first = copy * batch_.loops + parcel % batch_.loops, count = smaller(width_, copies_ - copy);
      if (count == kLanes<T> && play_abreast(first, memory.get())) continue;
      for (int64_t i = 0; i < count; ++i) play(first + i * batch_.loops, memory.get());
    }
    return ffi::Error::Success();
  }

 private:
  __attribute__((flatten, noinline)) void play(int64_t game, T* memory) const {
    Loop(batch_, game, memory, memory + Loop::working_size(batch_)).run(Solo{});
  }

  __attribute__((flatten, noinline)) bool play_abreast([[maybe_unused]] int64_t first,
                                                       [[maybe_unused]] T* memory) const {
    if constexpr (kMayGoAbreast) return Lines(batch_, first).run(memory);
    return false;
  }

  const Batch<T> batch_;
  int64_t copies_, width_ = 1;
  std::atomic<int64_t> claimed_{0};
};

// It returns a future and never waits, since it may itself be running on the pool.
ffi::Future on_cpu(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results, Settings settings) {
  std::function<ffi::Error()> work = ffi::Error::Success;
  int64_t workers = 1;
  const ffi::Error refusal = Call{arguments, results, settings}.dispatch([&](auto tag, auto batch) {
    using T = std::remove_pointer_t<decltype(batch.snapshots)>;
    const double updates =
        double(batch.games) * batch.shape.row * batch.shape.column * batch.stage_length * batch.stage_length;
    const int64_t most = greater<int64_t>(1, smaller(batch.games, pool.num_threads()));
    workers = int64_t(clamp<double>(updates / kWorthAThread, 1, most));
    work = [parcels = std::make_shared<Parcels<typename decltype(tag)::type, T>>(batch, workers)] {
      return parcels->work();
    };
    return ffi::Error::Success();
  });

  ffi::CountDownPromise done(workers);
  ffi::Future future(done);
  for (int64_t worker = 1; worker < workers; ++worker) pool.Schedule([=]() mutable { done.CountDown(work()); });
  done.CountDown(refusal.failure() ? refusal : work());
  return future;
}

}  // namespace
}  // namespace jaxdrift

JAXDRIFT_EXPORT(jaxdrift::on_cpu, .Ctx<xla::ffi::ThreadPool>());

// The widest vectors, in bytes, that this processor and its operating system can run. Ask the baseline build.
extern "C" __attribute__((visibility("default"))) int jaxdrift_vector_bytes() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) return 64;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 32;
#endif
  return 16;
}
