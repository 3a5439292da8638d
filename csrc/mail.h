// Messages between the ranks of one host, through shared memory (shared/parallel/pipes.py).
//
// Layout: [from, to] pipes, each a header and then a ring of bytes. Messages are not framed: both
// ends run the same program, so both know what comes next.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "kernel.h"

namespace baton {

// A team of ranks, as one of its members sees it.
struct Team {
  Tensor pipes;
  Tensor members;  // [size]: each one's index among the pipes
  int64_t place;   // our own, among the members
  bool may_spin;

  int64_t size() const { return members.width; }
  int64_t index(int64_t member) const { return members.at<int32_t>(0)[member]; }
};

template <>
inline Team unpack<Team>(Arguments& arguments) {
  return {unpack<Tensor>(arguments), unpack<Tensor>(arguments), unpack<int64_t>(arguments),
          unpack<bool>(arguments)};
}

// The part of `total` that falls to one of `size` members.
struct Share {
  Share(int64_t total, int64_t member, int64_t size)
      : first(total * member / size), count(total * (member + 1) / size - first) {}

  int64_t first, count;
};

// Pieces of memory that are read or filled in order.
class Pieces {
 public:
  void add(void* data, size_t size);
  bool done() const { return next_ == pieces_.size(); }

  // Offers the next `limit` bytes at most to copy(data, size, offset), which returns how many it
  // took. So does this.
  template <class Copy>
  size_t consume(size_t limit, Copy copy);

 private:
  struct Piece {
    char* data;
    size_t size;
  };
  std::vector<Piece> pieces_;
  size_t next_ = 0;
};

// Notes what goes to and comes from each member, ourselves included, and then moves it all. A wait
// has no deadline of its own: when a rank fails, its worker's lifeline ends every process.
class Mail {
 public:
  explicit Mail(const Team& team) : team_(team), out_(team.size()), in_(team.size()) {}

  template <class T>
  void send(int64_t member, const T* data, int64_t count) {
    out_[member].add(const_cast<T*>(data), count * sizeof(T));
  }

  template <class T>
  void receive(int64_t member, T* data, int64_t count) {
    in_[member].add(data, count * sizeof(T));
  }

  void await_received() { move_until(false); }  // Sends may still be under way.
  void deliver() { move_until(true); }

 private:
  void move_until(bool all_sent);
  bool push(int64_t member);
  bool pull(int64_t member);
  bool copy_own();

  const Team& team_;
  std::vector<Pieces> out_, in_;
};

}  // namespace baton
