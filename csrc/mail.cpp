#include "mail.h"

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

constexpr size_t kBurst = 64 << 10;  // The reader starts on these bytes while the next are written.
constexpr auto kSpin = std::chrono::microseconds(500);

// Rings when one of a rank's pipes has changed.
struct Bell {
  std::atomic<uint32_t> rings, sleeping;

  void ring() {
    ++rings;
#if defined(__linux__)
    if (sleeping) syscall(SYS_futex, &rings, FUTEX_WAKE, 1, nullptr, nullptr, 0);
#endif
  }

  void wait(uint32_t seen, bool may_spin) {
    if (may_spin && spin_until(kSpin, [&] { return rings != seen; })) return;
    sleeping = 1;
#if defined(__linux__)
    syscall(SYS_futex, &rings, FUTEX_WAIT, seen, nullptr, nullptr, 0);
#else
    std::this_thread::yield();
#endif
    sleeping = 0;
  }
};

struct Header {
  alignas(kCacheLine) std::atomic<uint64_t> written;
  alignas(kCacheLine) std::atomic<uint64_t> read;
  alignas(kCacheLine) Bell bell;  // used in a rank's pipe to itself
};

struct Pipe {
  Pipe(const Team& team, int64_t from, int64_t to)
      : header(*reinterpret_cast<Header*>(team.pipes.at<char>(team.index(from), team.index(to)))),
        ring(reinterpret_cast<char*>(&header + 1)),
        capacity(team.pipes.width - sizeof(Header)) {}

  // How many of `ready` bytes from `position` on are moved in one go.
  size_t burst(uint64_t position, size_t ready) const {
    return std::min({ready, kBurst, capacity - static_cast<size_t>(position % capacity)});
  }

  Header& header;
  char* ring;
  size_t capacity;
};

Bell& bell_of(const Team& team, int64_t member) { return Pipe(team, member, member).header.bell; }

}  // namespace

void Pieces::add(void* data, size_t size) {
  if (size == 0) return;
  if (!done() && pieces_.back().data + pieces_.back().size == data) {
    pieces_.back().size += size;
  } else {
    pieces_.push_back({static_cast<char*>(data), size});
  }
}

template <class Copy>
size_t Pieces::consume(size_t limit, Copy copy) {
  size_t total = 0;
  while (total < limit && !done()) {
    Piece& piece = pieces_[next_];
    size_t size = copy(piece.data, std::min(piece.size, limit - total), total);
    if (size == 0) break;
    piece.data += size;
    piece.size -= size;
    total += size;
    next_ += piece.size == 0;
  }
  return total;
}

bool Mail::push(int64_t member) {
  if (out_[member].done()) return false;
  Pipe pipe(team_, team_.place, member);
  uint64_t at = pipe.header.written;
  size_t limit = pipe.burst(at, pipe.capacity - (at - pipe.header.read));
  if (limit == 0) return false;
  pipe.header.written += out_[member].consume(limit, [&](char* data, size_t size, size_t offset) {
    std::memcpy(pipe.ring + at % pipe.capacity + offset, data, size);
    return size;
  });
  bell_of(team_, member).ring();
  return true;
}

bool Mail::pull(int64_t member) {
  if (in_[member].done()) return false;
  Pipe pipe(team_, member, team_.place);
  uint64_t at = pipe.header.read;
  size_t limit = pipe.burst(at, pipe.header.written - at);
  if (limit == 0) return false;
  pipe.header.read += in_[member].consume(limit, [&](char* data, size_t size, size_t offset) {
    std::memcpy(data, pipe.ring + at % pipe.capacity + offset, size);
    return size;
  });
  // The writer can be waiting only if it has filled the ring.
  if (pipe.header.written - at >= pipe.capacity) bell_of(team_, member).ring();
  return true;
}

bool Mail::copy_own() {
  return out_[team_.place].consume(kBurst, [&](char* from, size_t available, size_t) {
    return in_[team_.place].consume(available, [&](char* to, size_t size, size_t offset) {
      std::memcpy(to, from + offset, size);
      return size;
    });
  });
}

void Mail::move_until(bool all_sent) {
  Bell& bell = bell_of(team_, team_.place);
  auto done = [](const std::vector<Pieces>& all) {
    return std::ranges::all_of(all, &Pieces::done);
  };
  while (!done(in_) || (all_sent && !done(out_))) {
    uint32_t seen = bell.rings;
    bool moved = false;
    for (int64_t distance = 1; distance < team_.size(); ++distance) {
      int64_t member = (team_.place + distance) % team_.size();
      moved |= push(member);
      moved |= pull(member);
    }
    if (!copy_own() && !moved) bell.wait(seen, team_.may_spin);
  }
}

}  // namespace baton
