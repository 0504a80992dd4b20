// The threads that share a kernel's tasks, and their scratch memory.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

// Memory that a kernel may use until it returns. It only grows.
class Scratch {
 public:
  template <class T>
  T* get(int64_t count) {
    const size_t lines = ceil_div(count * sizeof(T), sizeof(Line));
    if (lines > memory_.size()) memory_.resize(lines);
    return reinterpret_cast<T*>(memory_.data());
  }

  // Several arrays at once: `ask` is given a function to call with each pointer and its count.
  template <class Ask>
  void divide(Ask ask) {
    const auto lines = [](auto* array, int64_t count) {
      return ceil_div(count * sizeof *array, sizeof(Line));
    };
    int64_t total = 0;
    ask([&](auto*& array, int64_t count) { total += lines(array = nullptr, count); });
    Line* next = get<Line>(total);
    ask([&](auto*& array, int64_t count) {
      array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(next);
      next += lines(array, count);
    });
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> memory_;
};

// Each thread works through its own run of tasks from the front, so that it streams through
// memory, and then takes what is left of the others' from the back. A job ends when its tasks are
// done, not when every thread has reported: one that the system has put aside delays at most the
// task it holds.
class Team {
 public:
  explicit Team(int size) : size_(size), members_(new Member[size]) {
    for (int i = 1; i < size; i++) helpers_.emplace_back([this, i] { help(i); });
  }

  ~Team() {
    stopping_ = true;
    announce();
    for (auto& helper : helpers_) helper.join();
  }

  Scratch shared;
  struct {
    int part = 0, parts = 1;
  } share;  // For a team that stands for one thread of another: its part of a layer's panels.

  int size() const { return size_; }

  // Calls task(index, scratch) for each index below count. One caller at a time.
  template <class Task>
  void run(int64_t count, const Task& task) {
    if (count <= 1 || size_ == 1) {
      for (int64_t i = 0; i < count; i++) task(i, members_[0].scratch);
      return;
    }
    task_ = &task;
    call_ = [](const void* task, int64_t i, Scratch& scratch) {
      (*static_cast<const Task*>(task))(i, scratch);
    };
    unfinished_ = count;
    for (int i = 0; i < size_; i++) {
      members_[i].range = uint64_t(count * (i + 1) / size_) << 32 | uint64_t(count * i / size_);
    }
    announce();
    work(0);
    for (int spins = 1; unfinished_; spins++) relax(spins);
  }

  // The same for those indices that are this team's share.
  template <class Task>
  void run_share(int64_t count, const Task& task) {
    const int64_t first = count * share.part / share.parts;
    run(count * (share.part + 1) / share.parts - first,
        [&](int64_t index, Scratch& scratch) { task(first + index, scratch); });
  }

  // Calls row(index) for each row, in tasks large enough to be worth handing over.
  template <class Row>
  void for_rows(int64_t rows, int64_t floats_per_row, const Row& row) {
    const int64_t grain = ceil_div(8192, floats_per_row);
    run(ceil_div(rows, grain), [&](int64_t task, Scratch&) {
      for (int64_t i = task * grain; i < std::min(rows, (task + 1) * grain); i++) row(i);
    });
  }

 private:
  // Long enough to span the Python between two steps, so that a busy worker pays no wake-ups.
  static constexpr std::chrono::microseconds kSpinTime{2000};

  struct alignas(64) Member {
    std::atomic<uint64_t> range{0};  // Tasks not yet taken: end << 32 | begin.
    Scratch scratch;
  };

  static void relax(int spins) { spins % 64 ? spin_pause() : std::this_thread::yield(); }

  static int64_t take(std::atomic<uint64_t>& range, bool front) {
    for (uint64_t seen = range;;) {
      const uint32_t begin = seen, end = seen >> 32;
      if (begin >= end) return -1;
      const uint64_t rest = front ? seen + 1 : seen - (uint64_t(1) << 32);
      if (range.compare_exchange_weak(seen, rest)) return front ? begin : end - 1;
    }
  }

  // The job is read only after a task of it is taken, and cannot change until that task is counted.
  void work(int self) {
    int64_t done = 0;
    for (int offset = 0; offset < size_; offset++) {
      auto& range = members_[(self + offset) % size_].range;
      for (int64_t i; (i = take(range, offset == 0)) >= 0; done++) {
        call_(task_, i, members_[self].scratch);
      }
    }
    if (done) unfinished_ -= done;
  }

  void announce() {
    job_number_++;
    if (sleepers_) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
  }

  void await_job(uint64_t last) {
    const auto bedtime = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 1; job_number_ == last; spins++) {
      relax(spins);
      if (spins % 64 == 0 && std::chrono::steady_clock::now() > bedtime) {
        std::unique_lock<std::mutex> lock(mutex_);
        sleepers_++;
        wake_.wait(lock, [&] { return job_number_ != last; });
        sleepers_--;
      }
    }
  }

  void help(int self) {
    for (uint64_t last = 0; !stopping_; work(self)) {
      await_job(last);
      last = job_number_;
    }
  }

  const int size_;
  std::unique_ptr<Member[]> members_;
  std::vector<std::thread> helpers_;
  const void* task_ = nullptr;
  void (*call_)(const void*, int64_t, Scratch&) = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<uint64_t> job_number_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};
