// The token exchange within a host: what shared/moe/exchange.py does, but over shared memory. The
// group is all of the worker's ranks. Nothing is added up here.
//
// A slot holds one expert. Slots are numbered through the expert groups, and each rank of an expert
// group holds a slice of all that group's experts.
#include <numeric>

#include "mailbox.h"

namespace baton {
namespace {

enum class Exchange : int32_t { kAllGather, kHighThroughput, kLowLatency };

// Maps slots to ranks. An expert group has `per_group` slots and `group_ranks` ranks.
struct Slots {
  int64_t per_group, group_ranks;

  int64_t first_rank(int32_t slot) const { return slot / per_group * group_ranks; }
  bool is_on(int32_t slot, int64_t rank) const { return slot / per_group == rank / group_ranks; }
};

// Turns chosen experts into slots. A row of `copies` is an expert's number of slots, then those
// slots. Successive rows of tokens take an expert's slots in turn.
void assign_slots(Step& step, int64_t rank, Tensor choices, Tensor copies, Tensor slots) {
  for (int64_t row = 0; row < step.rows; ++row) {
    for (int64_t i = 0; i < choices.width; ++i) {
      int32_t expert = choices.at<int32_t>(row)[i];
      const int32_t* entry = copies.at<int32_t>(expert);
      slots.at<int32_t>(row)[i] = entry[1 + (row + rank) % entry[0]];
    }
  }
}
BATON_KERNEL(assign_slots);

// Sends rows, with their slots, to the ranks that hold those slots.
class Dispatch {
 public:
  Dispatch(const Step& step, const RankGroup& group, Slots layout, Tensor x, Tensor slots,
           Tensor arrived)
      : group_(group),
        mailbox_(group),
        layout_(layout),
        rows_(step.rows),
        x_(x),
        slots_(slots),
        arrived_(arrived),
        rows_from_(step.rank_rows, step.rank_rows + group.size()) {}

  // Every row goes to every rank.
  void all_gather() {
    send<int32_t>(slots_, false);
    send<float>(x_, false);
    receive_slots();
    receive_rows(false);
    mailbox_.deliver();
  }

  // Counts go first, and then each row goes only to the ranks that need it.
  void high_throughput() {
    std::vector<int32_t> rows_to(group_.size());
    for (int64_t rank = 0; rank < group_.size(); ++rank) {
      for (int64_t row = 0; row < rows_; ++row) rows_to[rank] += needs(rank, own_slots(row));
      mailbox_.send(rank, &rows_to[rank], 1);
      mailbox_.receive(rank, &rows_from_[rank], 1);
    }
    mailbox_.deliver();
    send<int32_t>(slots_, true);
    send<float>(x_, true);
    receive_slots();
    receive_rows(false);
    mailbox_.deliver();
  }

  // Every row has a fixed place at the receiver, so no counts go first. The slots travel just ahead
  // and say which places get filled.
  void low_latency() {
    send<int32_t>(slots_, false);
    send<float>(x_, true);
    receive_slots();
    mailbox_.await_received();
    receive_rows(true);
    mailbox_.deliver();
  }

  // Calls f(source rank, row of `arrived`) for each row that has arrived.
  template <class F>
  void each_arrival(F f) const {
    for (int64_t rank = 0, row = 0; rank < group_.size(); ++rank)
      for (int64_t i = 0; i < rows_from_[rank]; ++i) f(rank, row++);
  }

  int32_t* arrived_slots(int64_t row) { return arrived_slots_.data() + row * slots_.width; }

 private:
  const int32_t* own_slots(int64_t row) const { return slots_.at<int32_t>(row); }

  bool needs(int64_t rank, const int32_t* slots) const {
    return std::any_of(slots, slots + slots_.width,
                       [&](int32_t slot) { return layout_.is_on(slot, rank); });
  }

  template <class T>
  void send(const Tensor& tensor, bool only_needed) {
    for (int64_t rank = 0; rank < group_.size(); ++rank)
      for (int64_t row = 0; row < rows_; ++row)
        if (!only_needed || needs(rank, own_slots(row)))
          mailbox_.send(rank, tensor.at<T>(row), tensor.width);
  }

  void receive_slots() {
    arrived_slots_.resize(std::reduce(rows_from_.begin(), rows_from_.end()) * slots_.width);
    each_arrival([&](int64_t rank, int64_t row) {
      mailbox_.receive(rank, arrived_slots(row), slots_.width);
    });
  }

  void receive_rows(bool only_needed) {
    each_arrival([&](int64_t rank, int64_t row) {
      if (!only_needed || needs(group_.index, arrived_slots(row)))
        mailbox_.receive(rank, arrived_.at(row), x_.width);
    });
  }

  const RankGroup& group_;
  Mailbox mailbox_;
  Slots layout_;
  int64_t rows_;
  Tensor x_, slots_, arrived_;
  std::vector<int32_t> rows_from_, arrived_slots_;
};

// Sends each token to its experts. Afterwards the step's rows are the (token, expert) pairs that
// this rank computes: `sources` has each pair's row of `arrived`, and `experts` its local expert.
// Pairs are ordered by source rank, row and choice, and `counts` has their number for each source
// rank.
void dispatch(Step& step, RankGroup group, int64_t slots_per_group, int64_t group_ranks, Tensor x,
              Tensor slots, Tensor arrived, Tensor sources, Tensor experts, Tensor counts) {
  Slots layout{slots_per_group, group_ranks};
  Dispatch rows(step, group, layout, x, slots, arrived);
  switch (static_cast<Exchange>(step.exchange)) {
    case Exchange::kAllGather:
      rows.all_gather();
      break;
    case Exchange::kHighThroughput:
      rows.high_throughput();
      break;
    case Exchange::kLowLatency:
      rows.low_latency();
  }
  step.rows = 0;
  std::fill_n(counts.at<int32_t>(0), group.size(), 0);
  rows.each_arrival([&](int64_t rank, int64_t row) {
    for (int64_t i = 0; i < slots.width; ++i) {
      int32_t slot = rows.arrived_slots(row)[i];
      if (!layout.is_on(slot, group.index)) continue;
      *sources.at<int32_t>(step.rows) = row;
      *experts.at<int32_t>(step.rows++) = slot % slots_per_group;
      ++counts.at<int32_t>(0)[rank];
    }
  });
}
BATON_KERNEL(dispatch);

// Sends the experts' outputs back to the tokens' ranks, into `out` as [rows, chosen, width]. Both
// ends know all sizes by now.
void collect(Step& step, RankGroup group, int64_t slots_per_group, int64_t group_ranks,
             Tensor products, Tensor counts, Tensor slots, Tensor out) {
  Slots layout{slots_per_group, group_ranks};
  Mailbox mailbox(group);
  for (int64_t rank = 0, product = 0; rank < group.size(); ++rank)
    for (int64_t i = 0; i < counts.at<int32_t>(0)[rank]; ++i)
      mailbox.send(rank, products.at(product++), products.width);
  step.rows = step.rank_rows[group.index];
  for (int64_t slice = 0; slice < group_ranks; ++slice) {
    Shard columns(out.width, slice, group_ranks);
    for (int64_t row = 0; row < step.rows; ++row)
      for (int64_t i = 0; i < slots.width; ++i)
        mailbox.receive(layout.first_rank(slots.at<int32_t>(row)[i]) + slice,
                        out.at(row, i) + columns.first, columns.count);
  }
  mailbox.deliver();
}
BATON_KERNEL(collect);

}  // namespace
}  // namespace baton
