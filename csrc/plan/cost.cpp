#include "plan/cost.h"

#include <algorithm>
#include <cmath>

#include "plan/catalogue.h"
#include "plan/work.h"

namespace qgemm {
namespace {

// Measured, not fitted: writing a value at a time takes this many times as long.
constexpr double kUnalignedWrite = 2, kUnalignedSwappedWrite = 3;
// Measured too, on dense GEMMs that follow each other: 80 CTAs that each take a whole SM of the 132
// read 16% more slowly than 107 do. Half of that counts, since it goes with a kernel between them.
constexpr double kHarmlessIdle = 0.28, kIdleReads = 0.7;
// And so is this share, by which the other terms underrate experts' tiles of three warpgroups.
constexpr double kThirdWarpgroup = 0.12;

Costs for_dense(Costs costs) {
  costs.high_power = costs.dense_high_power;
  costs.high_packed = costs.dense_high_packed;
  return costs;
}

// `costs`, with the sparse kernels' own constants in place of the others.
Costs for_sparse(Costs costs) {
  costs.mma_column = costs.sparse_column;
  costs.mma_rows = costs.sparse_rows;
  costs.fp8_power = costs.sparse_fp8_power;
  costs.int8_power = costs.sparse_int8_power;
  costs.traffic_power = costs.sparse_traffic;
  costs.l2_megabyte = costs.sparse_l2;
  costs.sm_kilobyte = costs.sparse_ingest;
  costs.load_latency = costs.sparse_latency;
  costs.least_step = costs.sparse_step;
  costs.tile_kilovalue = costs.sparse_tile;
  costs.lopsided = costs.sparse_lopsided;
  costs.overlap = costs.sparse_overlap;
  return costs;
}

Costs for_mixed(Costs costs) {
  costs.fp8_power = costs.mixed_power;
  costs.traffic_power = costs.mixed_traffic;
  costs.l2_megabyte = costs.mixed_l2;
  costs.sm_kilobyte = costs.mixed_ingest;
  costs.load_latency = costs.mixed_latency;
  costs.dram_megabyte = costs.mixed_dram;
  costs.rival_reads = costs.mixed_rival;
  costs.late_start = costs.mixed_late_start;
  costs.tile_kilovalue = costs.mixed_tile;
  costs.split = costs.mixed_split;
  costs.split_kilovalue = costs.mixed_split_kilovalue;
  costs.overlap = costs.mixed_overlap;
  return costs;
}

Costs for_experts(Costs costs) {
  costs.tile = costs.experts_tile;
  costs.tile_kilovalue = costs.experts_kilovalue;
  costs.grouped_shallow = costs.experts_shallow;
  costs.grouped_unshared = costs.experts_drift;
  costs.overlap = costs.experts_overlap;
  return costs;
}

Costs on(const Device& device, Costs costs) {
  costs.dram_megabyte /= device.bandwidth;
  costs.mma_column /= device.tensor_rate;
  costs.sparse_column /= device.tensor_rate;
  costs.mixed_column /= device.tensor_rate;
  return costs;
}

class Estimate {
 public:
  Estimate(const Plan& plan, const Problem& problem, const Device& device, const Costs& costs)
      : plan_(plan),
        problem_(problem),
        costs_(on(device, costs)),
        kernel_(kCatalogue[plan.kernel]),
        tile_(kernel_.tile),
        sms_(device.sms()),
        work_(work_of(plan, problem)),
        residents_(std::ceil(work_.busy / sms_)) {}

  double total() const {
    const double loop = work_.waves * work_.steps * step() + (work_.waves - 1) * between_tiles();
    return start() + slowest({loop * (1 + drift()), dram()}) + exchange() + last_write() +
           requantizing();
  }

 private:
  // Resources work at the same time, but not quite perfectly.
  double slowest(std::initializer_list<double> times) const {
    const double longest = std::max(times);
    double sum = 0;
    for (double time : times) sum += std::pow(time / longest, costs_.overlap);
    return longest * std::pow(sum, 1 / costs_.overlap);
  }

  bool is_for_experts() const { return tile_.mixed() && tile_.grouped; }
  int partners() const { return plan_.cluster_tokens + plan_.cluster_channels - 2; }
  double kilovalues() const { return tile_.tokens() * tile_.channels() / 1e3; }

  double start() const {
    // A quantizer comes between two such GEMMs, so neither starts beside the other.
    const bool quantized = tile_.mixed() && !tile_.grouped && is_fp8(problem_.operands);
    const double late = quantized
                            ? costs_.mixed_crowded * (plan_.occupancy != Occupancy::kAlone)
                            : costs_.late_start * (plan_.occupancy != Occupancy::kRoomForNext);
    const bool third = tile_.mixed() && !tile_.grouped && tile_.warpgroups > 2;
    return costs_.launch + late + costs_.mixed_third * third +
           costs_.cluster_start * (partners() > 0) +
           costs_.cutlass * (kernel_.family == Family::kCutlass);
  }

  // The share of the weights that several clusters read.
  double rivalry() const { return std::min(work_.weight_readers - 1, 1.0); }

  // The share of the SMs that stay idle, beyond what does no harm.
  double idleness() const {
    if (plan_.occupancy != Occupancy::kAlone || tile_.mixed() || tile_.sparse) return 0;
    return std::max(0.0, 1 - work_.busy / sms_ - kHarmlessIdle);
  }

  double dram() const {
    const double grouped = costs_.grouped_shallow / plan_.stages +
                           costs_.grouped_promoted * partners() * tile_.promoted;
    const double dense = costs_.rival_reads * rivalry() + kIdleReads * idleness();
    const double more = tile_.grouped ? grouped : dense;
    return work_.dram_bytes / 1e6 * costs_.dram_megabyte * (1 + more);
  }

  // A grouped kernel's CTAs drift apart, so that L2 merges fewer of their reads.
  double drift() const {
    if (!tile_.grouped) return 0;
    if (is_for_experts() && tile_.warpgroups > 2) return kThirdWarpgroup;
    const bool unshared = !tile_.promoted && partners() == 0;
    return kilovalues() *
           (costs_.grouped_unshared * unshared + costs_.grouped_pair * (residents_ - 1));
  }

  // What a step of an operand's tile costs L2, for each CTA that uses it.
  double l2_bytes(double bytes, int sharers, double merging) const {
    const double share = 1.0 / sharers + costs_.unshared_load * (1 - 1.0 / sharers);
    return bytes * share / (1 + merging);
  }

  // Multicast of the smaller operand ties CTAs together for little gain, most with few stages.
  double lopsidedness() const {
    const double excess = 2.0 * tile_.tokens() * tile_.token_bytes() / tile_.stage_bytes() - 1;
    return std::max(0.0, excess * ((plan_.cluster_tokens > 1) - (plan_.cluster_channels > 1))) /
           (plan_.stages - 1);
  }

  // The largest promoted tiles are short of registers.
  double crowding() const {
    return costs_.promote_parts * (tile_.parts() > 1) +
           costs_.promote_third * (tile_.promoted && tile_.warpgroups > 2);
  }

  // For each step, of a tile with a high part.
  double promotions() const {
    const int interval = plan_.promotion.interval;
    return kernel_.has_high_part() && work_.steps > interval ? 1.0 / interval : 0;
  }
  double promotion_work() const { return kernel_.packs_high_part() ? costs_.high_packed : 1; }

  // For each step, how long that leaves the tensor cores idle.
  double promotion_stall() const {
    const double columns = tile_.mma_tiles * work_.width * promotion_work();
    const double exposed = tile_.warpgroups > 1 ? tile_.warpgroups * costs_.high_exposed : 1;
    return promotions() * (costs_.high_wait + columns * costs_.high_column) * exposed;
  }

  // The instructions that decode one wgmma's weights.
  int decoding() const { return tile_.mixed() ? kDecoders[kernel_.decoder].instructions : 0; }

  // One step of K on every CTA at once.
  double step() const {
    const double tokens = work_.tokens, channels = work_.channels, busy = work_.busy;
    const double loaded = l2_bytes(tokens * tile_.token_bytes(), plan_.cluster_channels,
                                   costs_.merged_tokens * (work_.token_readers - 1)) +
                          l2_bytes(channels * tile_.channel_bytes(), plan_.cluster_tokens,
                                   costs_.merged_weights * (work_.weight_readers - 1));

    const double column_power = tile_.promoted                         ? costs_.promoted_power
                                : problem_.operands == Operands::kInt8 ? costs_.int8_power
                                                                       : costs_.fp8_power;
    const double power =
        busy / sms_ *
        (tile_.depth * tokens * channels / kMmaRows *
             (column_power + costs_.rows_power / work_.width) +
         tokens * channels / kMmaRows * promotions() * promotion_work() * costs_.high_power +
         tile_.depth * channels / kMmaRows * decoding() * costs_.mixed_decode_power +
         loaded / 1e3 * costs_.traffic_power);
    const double l2 = busy * loaded / 1e6 * costs_.l2_megabyte;
    const double ingest = residents_ * work_.stage_bytes / 1e3 * costs_.sm_kilobyte;
    const double latency = (costs_.load_latency + partners() * costs_.multicast_latency +
                            costs_.rival_latency * rivalry()) /
                           (plan_.stages - 1);
    const double mma = residents_ * tile_.warpgroups * mma_tiles() *
                       (1 + costs_.second_mma_tile * (tile_.mma_tiles > tile_.consumers));
    return slowest({power, l2, ingest, latency, mma + promotion_stall(), consumer()}) *
           (1 + costs_.lopsided * lopsidedness() + crowding());
  }

  // One warpgroup's use of the tensor cores. A narrow MMA tile is bound by shared memory, and so is
  // a sparse one of any width.
  double mma_tiles() const {
    if (tile_.mixed()) {
      const double columns = work_.width * costs_.mixed_column;
      const double issuing = costs_.mixed_issue + decoding() * costs_.mixed_instruction;
      return tile_.depth * std::max(columns, issuing + columns * costs_.mixed_exposed) +
             is_for_experts() * costs_.experts_step;
    }
    const double columns = work_.width * costs_.mma_column;
    if (tile_.sparse) return tile_.depth * (costs_.mma_rows + columns);
    return tile_.mma_tiles * std::max(columns, costs_.mma_rows + columns / 2);
  }

  // One warpgroup's own chain of work.
  double consumer() const {
    if (tile_.mixed()) {
      return costs_.mixed_step +
             tile_.depth * (costs_.mixed_wait + decoding() * costs_.mixed_own_instruction +
                            work_.width * costs_.mixed_own_column);
    }
    if (!tile_.promoted) return costs_.least_step;
    const double wait = mma_tiles() + tile_.mma_tiles * costs_.promote_wait;
    const double adding =
        tile_.width * costs_.promote_column + tile_.factors() * costs_.promote_factor;
    return wait + tile_.mma_tiles * adding;
  }

  double write_factor() const {
    if (bytes_of(problem_.output) == 4)
      return kernel_.family == Family::kCutlass ? 2 : 2 * kUnalignedWrite;
    if (!problem_.aligned_output) return tile_.swapped ? kUnalignedSwappedWrite : kUnalignedWrite;
    return 1 + costs_.swapped_write * tile_.swapped;
  }

  double between_tiles() const {
    const double written = tile_.promoted ? write_factor() : 1 + (write_factor() - 1) / 4;
    const double epilogue = costs_.tile + kilovalues() * costs_.tile_kilovalue * written;
    // The other ping-pong consumer's mainloop hides it, if that is long enough for its slower
    // writes.
    if (tile_.consumers == 1)
      return epilogue * (1 + is_for_experts() * costs_.experts_paired * (residents_ - 1));
    const double mainloop = work_.steps * step();
    return slowest({mainloop, kilovalues() * costs_.pingpong_kilovalue * write_factor()}) -
           mainloop;
  }

  double exchange() const {
    if (plan_.split == 1) return 0;
    const double received =
        kilovalues() / tile_.warps() * divide_up(tile_.warps(), plan_.split) * (plan_.split - 1);
    return costs_.split + received * costs_.split_kilovalue;
  }

  double last_write() const {
    return kilovalues() * costs_.last_kilovalue * write_factor() / std::sqrt(plan_.split);
  }

  // A pass reads 16-bit gates and ups, and writes a code for each two.
  double requantizing() const {
    if (!problem_.requantized || tile_.requantizes()) return 0;
    return costs_.launch + 2.5 * problem_.expected_rows * problem_.n / 1e6 * costs_.dram_megabyte;
  }

  const Plan& plan_;
  const Problem& problem_;
  const Costs costs_;
  const KernelSpec& kernel_;
  const Tile& tile_;
  const double sms_;
  const Work work_;
  const double residents_;  // CTAs that share an SM
};

}  // namespace

const Costs& fitted_costs() {
  static constexpr Costs kFitted{
#include "plan/costs.inc"
  };
  return kFitted;
}

double estimate(const Plan& plan, const Problem& problem, const Device& device,
                const Costs& costs) {
  if (problem.decoder != kNoDecoder) {
    const Costs mixed = for_mixed(costs);
    return Estimate(plan, problem, device, problem.groups ? for_experts(mixed) : mixed).total();
  }
  if (problem.sparse) return Estimate(plan, problem, device, for_sparse(costs)).total();
  return Estimate(plan, problem, device, problem.groups ? costs : for_dense(costs)).total();
}

}  // namespace qgemm
