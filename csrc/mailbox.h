// Messages between the ranks of one host, through shared memory (shared/parallel/ring_buffers.py).
//
// Layout: there is a ring buffer for each ordered pair of ranks, made of a header and then the
// bytes. Messages are not framed: both ends run the same program, so both know what comes next.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "kernel.h"

namespace baton {

// A group of ranks on one host, as one of its members sees it.
struct RankGroup {
  Tensor buffers;  // [from, to, bytes], for all ranks of the host
  Tensor members;  // [size]: each member's index in `buffers`
  int64_t index;   // this rank's, among the members
  bool may_spin;   // whether every rank has a core of its own to wait on

  int64_t size() const { return members.width; }
  int64_t buffer_index(int64_t member) const { return members.at<int32_t>(0)[member]; }
};

template <>
inline RankGroup unpack<RankGroup>(Arguments& arguments) {
  return {unpack<Tensor>(arguments), unpack<Tensor>(arguments), unpack<int64_t>(arguments),
          unpack<bool>(arguments)};
}

// The range of `total` items that belongs to one of `size` members.
struct Shard {
  Shard(int64_t total, int64_t member, int64_t size)
      : first(total * member / size), count(total * (member + 1) / size - first) {}

  int64_t first, count;
};

// A list of memory ranges that are read or filled in order, like an iovec.
class Segments {
 public:
  void add(void* data, size_t size);
  bool done() const { return next_ == segments_.size(); }

  // Passes up to `limit` further bytes to copy(data, size, offset), which returns how many it took.
  // Returns the total that was taken.
  template <class Copy>
  size_t consume(size_t limit, Copy copy);

 private:
  struct Segment {
    char* data;
    size_t size;
  };
  std::vector<Segment> segments_;
  size_t next_ = 0;
};

// One exchange within a group. send() and receive() only queue memory ranges, for any member
// including this one, and deliver() copies them all.
//
// A wait has no deadline. When a rank is lost, the heartbeat (shared/parallel/heartbeat.py) has the
// abort_transfers kernel called, which makes the wait throw.
class Mailbox {
 public:
  explicit Mailbox(const RankGroup& group) : group_(group), out_(group.size()), in_(group.size()) {}

  template <class T>
  void send(int64_t member, const T* data, int64_t count) {
    out_[member].add(const_cast<T*>(data), count * sizeof(T));
  }

  template <class T>
  void receive(int64_t member, T* data, int64_t count) {
    in_[member].add(data, count * sizeof(T));
  }

  void await_received() { transfer(false); }  // Sends may still be under way afterwards.
  void deliver() { transfer(true); }

 private:
  void transfer(bool all_sent);
  bool push(int64_t member);
  bool pull(int64_t member);
  bool copy_own();

  const RankGroup& group_;
  std::vector<Segments> out_, in_;
};

}  // namespace baton
