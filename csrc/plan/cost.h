// The cost model: how long a plan takes, from the resources that each step of K needs.
#pragma once

#include "plan/plan.h"

namespace qgemm {

// Times are microseconds on an H100 SXM. benchmarks/fit.py finds them, and writes costs.inc.
struct Costs {
  double launch;             // from the kernel before to the first data, and the last flush
  double late_start;         // more, where a CTA cannot start beside the kernel before
  double cluster_start;      // more, for multicast
  double dram_megabyte;      // a megabyte from DRAM
  double rival_reads;        // more, as a share, where several clusters read the same weights
  double l2_megabyte;        // a megabyte from L2 to all SMs
  double unshared_load;      // what is still paid for the bytes that multicast saves, as a share
  double merged_tokens;      // what each further reader of a line of tokens saves the others
  double merged_weights;     // the same for weights
  double sm_kilobyte;        // a kilobyte into one SM
  double load_latency;       // from freeing a stage to its being full again
  double multicast_latency;  // more, for each further CTA that must free it
  double rival_latency;      // more, where several clusters read the same weights
  double lopsided;           // more, as a share, where the smaller operand is the one multicast
  double least_step;         // a consumer's turn round the mainloop
  double mma_column;         // one column of one MMA tile for one step, at the full clock
  double mma_rows;           // reading an MMA tile's own rows, which bounds narrow tiles
  double second_mma_tile;    // more, as a share, for two MMA tiles a warpgroup without ping-pong
  double fp8_power;          // the same column on all SMs at once, where power sets the clock
  double int8_power;         // the same for INT8
  double promoted_power;     // and with promotion
  double rows_power;         // more, for each MMA tile
  double traffic_power;      // more, for each kilobyte that an SM loads
  double promote_wait;       // a promoted MMA tile's wait for its wgmma
  double promote_column;     // its additions, for one column
  double promote_factor;     // and for each scale that it multiplies out
  double promote_parts;      // more for a step, as a share, where a tile is multiplied in parts
  double promote_third;      // the same, where it has a third warpgroup
  double high_power;         // as fp8_power, for moving one column to a float32 high part
  double high_wait;          // emptying the tensor cores for that
  double high_column;        // and its additions, for one column
  double high_packed;        // how many times as much a packed high part's columns cost
  double high_exposed;       // the share of that time which other warpgroups do not fill
  double dense_high_power;   // as high_power, for one matrix of 8-bit weights
  double dense_high_packed;  // as high_packed
  double sparse_column;      // as mma_column, for 128 bytes of each token beside 2:4 weights
  double sparse_rows;        // as mma_rows, which a sparse MMA tile of any width pays as well
  double sparse_fp8_power;   // as fp8_power
  double sparse_int8_power;  // as int8_power
  double sparse_traffic;     // as traffic_power
  double sparse_l2;          // as l2_megabyte
  double sparse_ingest;      // as sm_kilobyte
  double sparse_latency;     // as load_latency
  double sparse_step;        // as least_step, with the wait for the positions
  double sparse_tile;        // as tile_kilovalue
  double sparse_lopsided;    // as lopsided
  double sparse_overlap;     // as overlap
  double mixed_issue;        // a mixed-input panel's four wgmmas, however narrow
  double mixed_instruction;  // more, for each instruction that decoding one of them takes
  double mixed_column;       // as mma_column
  double mixed_exposed;      // the share of that which decoding does not hide behind
  double mixed_wait;         // a lone warpgroup's waits in one panel
  double mixed_own_instruction;  // and its time for each instruction
  double mixed_own_column;       // and for each column
  double mixed_power;            // as fp8_power
  double mixed_decode_power;     // more, for each instruction
  double mixed_traffic;          // as traffic_power
  double mixed_l2;               // as l2_megabyte
  double mixed_ingest;           // as sm_kilobyte
  double mixed_latency;          // as load_latency
  double mixed_step;             // more than its panels, for a consumer's step
  double mixed_dram;             // as dram_megabyte
  double mixed_rival;            // as rival_reads
  double mixed_late_start;       // as late_start
  double mixed_crowded;          // for FP8 tokens, where CTAs that share an SM land unevenly
  double mixed_third;            // starting a dense CTA that has a third warpgroup
  double mixed_tile;             // as tile_kilovalue
  double mixed_split;            // as split
  double mixed_split_kilovalue;  // as split_kilovalue
  double mixed_overlap;          // as overlap
  double experts_tile;           // as tile, for a grouped mixed-input kernel
  double experts_kilovalue;      // as tile_kilovalue
  double experts_paired;         // more than both, as a share, where two CTAs share an SM
  double experts_step;           // an SM's time for each warpgroup's step, beside its panels
  double experts_drift;          // as grouped_unshared
  double experts_shallow;        // as grouped_shallow
  double experts_overlap;        // as overlap
  double tile;                   // between two tiles of a CTA
  double tile_kilovalue;         // more, for each thousand values, unless ping-pong hides it
  double pingpong_kilovalue;     // an epilogue's time then, beside the other consumer's mainloop
  double last_kilovalue;         // writing a thousand values of a CTA's last tile
  double swapped_write;          // more for a swapped tile, whose runs of channels are short
  double split;                  // exchanging split-K partials
  double split_kilovalue;        // more, for each thousand values that a warpgroup receives
  double cutlass;                // more, for a CUTLASS kernel
  double grouped_shallow;        // more time for DRAM, as a share, over a grouped kernel's stages
  double grouped_promoted;       // and more again, for multicast among promoted tiles
  double grouped_unshared;  // more, as a share for each thousand values, for other tiles without
  double grouped_pair;      // the same, where two CTAs share an SM
  double overlap;           // the power of the norm that joins resources: 1 adds them
};

const Costs& fitted_costs();

double estimate(const Plan& plan, const Problem& problem, const Device& device,
                const Costs& costs = fitted_costs());

}  // namespace qgemm
