#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace leadout {

// Threads that stay awake for the length of a pass. Each works through its own run of tasks, so that
// it streams adjacent memory, and then takes over what the others have left. Nobody waits for a
// thread that has not joined in, so one that has lost its core to another process costs little.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(runs_.size()); }

  // Calls task(index, thread) for every index below `count`. One caller at a time.
  template <class Task>
  void run(int count, const Task& task) {
    dispatch(count, &task, [](const void* erased, int index, int thread) {
      (*static_cast<const Task*>(erased))(index, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int, int);
  struct alignas(128) Run {
    std::atomic<int> next;
    int end;
  };

  void dispatch(int count, const void* task, Call call);
  void work(int thread);
  void serve(int thread);
  void stop();
  unsigned await_job(unsigned seen);

  std::vector<Run> runs_;
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<unsigned> epoch_{0};  // Odd while a job is open.
  const void* task_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> working_{0};
  alignas(128) std::atomic<int> sleeping_{0};
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

}  // namespace leadout
