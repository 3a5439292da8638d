#include "mailbox.h"

#include <atomic>
#include <thread>

#include "spin.h"

#if defined(__linux__)
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace baton {
namespace {

// The most bytes copied at once, so that the reader can start while the next ones are written.
constexpr size_t kBurst = 64 << 10;
constexpr auto kSpin = std::chrono::microseconds(500);

// What a waiting rank sleeps on. It is notified when one of the rank's ring buffers has changed.
struct Wakeup {
  std::atomic<uint32_t> changes, sleeping, aborted;

  void notify() {
    ++changes;
#if defined(__linux__)
    if (sleeping) syscall(SYS_futex, &changes, FUTEX_WAKE, 1, nullptr, nullptr, 0);
#endif
  }

  void wait(uint32_t seen, bool may_spin) {
    if (may_spin && spin_until(kSpin, [&] { return changes != seen; })) return;
    sleeping = 1;
#if defined(__linux__)
    syscall(SYS_futex, &changes, FUTEX_WAIT, seen, nullptr, nullptr, 0);
#else
    std::this_thread::yield();
#endif
    sleeping = 0;
  }
};

// The start of a ring buffer. Its counters are the bytes that have passed in all.
struct Header {
  alignas(kCacheLine) std::atomic<uint64_t> written;
  alignas(kCacheLine) std::atomic<uint64_t> read;
  alignas(kCacheLine) Wakeup wakeup;  // used only in a rank's buffer to itself
};

struct RingBuffer {
  RingBuffer(const RankGroup& group, int64_t from, int64_t to)
      : header(*reinterpret_cast<Header*>(
            group.buffers.at<char>(group.buffer_index(from), group.buffer_index(to)))),
        ring(reinterpret_cast<char*>(&header + 1)),
        capacity(group.buffers.width - sizeof(Header)) {}

  // Returns how many of `ready` bytes from `position` on can be copied at once.
  size_t burst(uint64_t position, size_t ready) const {
    return std::min({ready, kBurst, capacity - static_cast<size_t>(position % capacity)});
  }

  Header& header;
  char* ring;
  size_t capacity;
};

Wakeup& wakeup_of(const RankGroup& group, int64_t member) {
  return RingBuffer(group, member, member).header.wakeup;
}

// Makes this rank's present and future transfers throw, in every group. Any thread may call it.
void abort_transfers(Step&, RankGroup group) {
  Wakeup& wakeup = wakeup_of(group, group.index);
  wakeup.aborted = 1;
  wakeup.notify();
}
BATON_KERNEL(abort_transfers);

}  // namespace

void Segments::add(void* data, size_t size) {
  if (size == 0) return;
  if (!done() && segments_.back().data + segments_.back().size == data) {
    segments_.back().size += size;
  } else {
    segments_.push_back({static_cast<char*>(data), size});
  }
}

template <class Copy>
size_t Segments::consume(size_t limit, Copy copy) {
  size_t total = 0;
  while (total < limit && !done()) {
    Segment& segment = segments_[next_];
    size_t size = copy(segment.data, std::min(segment.size, limit - total), total);
    if (size == 0) break;
    segment.data += size;
    segment.size -= size;
    total += size;
    next_ += segment.size == 0;
  }
  return total;
}

// push, pull and copy_own each copy one burst, and return whether there was anything to copy.
bool Mailbox::push(int64_t member) {
  if (out_[member].done()) return false;
  RingBuffer buffer(group_, group_.index, member);
  uint64_t at = buffer.header.written;
  size_t limit = buffer.burst(at, buffer.capacity - (at - buffer.header.read));
  if (limit == 0) return false;
  buffer.header.written += out_[member].consume(limit, [&](char* data, size_t size, size_t offset) {
    std::memcpy(buffer.ring + at % buffer.capacity + offset, data, size);
    return size;
  });
  wakeup_of(group_, member).notify();
  return true;
}

bool Mailbox::pull(int64_t member) {
  if (in_[member].done()) return false;
  RingBuffer buffer(group_, member, group_.index);
  uint64_t at = buffer.header.read;
  size_t limit = buffer.burst(at, buffer.header.written - at);
  if (limit == 0) return false;
  buffer.header.read += in_[member].consume(limit, [&](char* data, size_t size, size_t offset) {
    std::memcpy(data, buffer.ring + at % buffer.capacity + offset, size);
    return size;
  });
  // The writer can be waiting only if it has filled the ring.
  if (buffer.header.written - at >= buffer.capacity) wakeup_of(group_, member).notify();
  return true;
}

bool Mailbox::copy_own() {
  return out_[group_.index].consume(kBurst, [&](char* from, size_t available, size_t) {
    return in_[group_.index].consume(available, [&](char* to, size_t size, size_t offset) {
      std::memcpy(to, from + offset, size);
      return size;
    });
  });
}

void Mailbox::transfer(bool all_sent) {
  Wakeup& wakeup = wakeup_of(group_, group_.index);
  auto done = [](const std::vector<Segments>& all) {
    return std::ranges::all_of(all, &Segments::done);
  };
  while (!done(in_) || (all_sent && !done(out_))) {
    uint32_t seen = wakeup.changes;
    if (wakeup.aborted) throw std::runtime_error("the wait for another rank was aborted");
    bool moved = false;
    for (int64_t distance = 1; distance < group_.size(); ++distance) {
      int64_t member = (group_.index + distance) % group_.size();
      moved |= push(member);
      moved |= pull(member);
    }
    if (!copy_own() && !moved) wakeup.wait(seen, group_.may_spin);
  }
}

}  // namespace baton
