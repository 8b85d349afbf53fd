// What follows from the Hopper family's knobs: geometry, shared memory, registers and the launch description.
// The kernel and the host's cost model both use it.
#pragma once

#include "gemm/launch.h"

namespace tilehound::hopper {

enum Store { kStoreDirect, kStoreStaged, kStoreDeferred, kStoreBuffered };
enum NextKernel { kNextAfterExit, kNextAfterWait, kNextAtOnce, kNextAfterLoads };
enum Evict { kEvictA = 1, kEvictB = 2, kEvictD = 4 };
// How C is fetched: into registers before the main loop or after it, or through the stages.
enum CSource { kCNone, kCEarly, kCLate, kCStaged };

constexpr int kWarpgroupThreads = 128;
constexpr int kProducerWarps = 2;  // One for A and one for B: a warp alone cannot keep up with small tiles.
constexpr int kWgmmaRows = 64;
constexpr int kPieceRows = 8;  // With dynamic scales, a warp quantises so many rows of a slab at a time.
constexpr int kUnquantisedBytes = kPieceRows * 2 * kScaleBlock;
constexpr int kPiecesInFlight = 6;
constexpr int kPrepassThreads = 128;
constexpr int kSlabBytes = 128;            // The widest swizzle span.
constexpr int kSlabK = kSlabBytes / 2;     // As tile_k, it counts in 16 bits, whatever the type.
constexpr int kWideSpan = kSlabBytes / 4;  // In floats.
constexpr int kEarlyFragments = 8;   // A thread may fetch all the terms of this many before its main loop.
constexpr int kFragmentBytes = 512;  // Four accumulators of each thread of a warp.

// The widest swizzle span, in elements, into which `extent` divides.
constexpr int widest_span(int extent) { return extent % 64 == 0 ? 64 : extent % 32 == 0 ? 32 : 16; }

// One operand's tile in a stage. K-major, it is slabs of `extent` rows of 128 bytes. Otherwise it is strips
// of `depth` rows of box.inner. Each of the blocks that share it loads box.outer rows of every slab or strip.
struct OperandPlan {
  int extent = 0;  // Along M or N.
  int unit = 2;    // The bytes of what TMA takes for an element: FP8 travels in pairs.
  int depth = 0;   // In those.
  bool k_major = true;
  int sharers = 1;
  Box box;
  int bytes = 0;

  constexpr OperandPlan(int extent, int tile_k, Dtype type, bool k_major, int sharers)
      : extent(extent),
        unit(size_of(type) == 4 ? 4 : 2),
        depth(2 * tile_k / unit),
        k_major(k_major),
        sharers(sharers),
        box(k_major ? Box{kSlabBytes / unit, extent / sharers}
                    : Box{unit == 4 ? kWideSpan : widest_span(extent), depth / sharers}),
        bytes(2 * extent * tile_k) {}
};

struct Plan {
  OperandPlan a;
  OperandPlan b;

  // The tile as wgmma sees it: D's, or with swapped operands its transpose. Consumers divide its rows,
  // unless they take turns.
  int rows = 0;
  int columns = 0;
  int row_blocks = 0;  // wgmmas that one consumer issues for each 16 of K.
  int fragments = 0;   // Groups of four accumulators in a thread.
  int consumer_warps = 0;
  int tile_warps = 0;      // Those that work on one tile.
  int output_columns = 0;  // What is left of the columns once a gated pair is multiplied.
  // A tile passes through shared memory to D in chunks of 64 rows, each of which is one or more TMA boxes.
  // A swapped gated pair leaves half the rows, and one stmatrix then covers twice the columns.
  int chunk_rows = 0;
  int group_columns = 0;
  int chunk_columns = 0;
  int box_rows = 0;
  int box_columns = 0;
  int chunk_bytes = 0;
  int chunks = 0;  // Of one consumer.

  // TF32 that is not K-major: wgmma's first operand goes through registers, and its second is transposed.
  bool rows_in_registers = false;
  int products_in_group = 0;  // Those whose registers are loaded together.
  bool transposes = false;
  int transposer_warps = 0;

  // Dynamic scales: the lowest tile's A is quantised on its way into a stage, and any other's by a prepass.
  bool quantises = false;
  bool has_prepass = false;

  CSource c_source = kCNone;
  int c_chunks_in_stage = 1;  // Of each consumer.
  int c_steps = 0;
  int partial_sums = 0;                 // FP8's sets of them; 0 if its sums are not promoted.
  int column_scales = 0;                // B's block scales that a slab has; 0 without block scales.
  bool holds_scales = false;            // Swapped, A's block scales wait in registers while the products run.
  int producer_warps = kProducerWarps;  // Block scales have one of their own, and transposing has more.
  int producer_arrivals = kProducerWarps;

  // Registers of a consumer thread: what it needs by estimate, and what it can have.
  int registers = 0;
  int register_limit = 0;
  bool moves_registers = false;  // From the producer to the consumers, with setmaxnreg.
  int producer_registers = 0;    // What it then keeps.

  // Shared memory, in bytes: the stages, then the staging buffers or the reduction buffer, then block scales
  // and the barriers.
  int stage_bytes = 0;
  int chunk_buffers = 0;    // Of one consumer.
  int reduction_slots = 0;  // Fragments that one block of a split tile adds up.
  bool reduction_reuses_stages = false;
  int output_offset = 0;
  int scale_offset = 0;
  int unquantised_offset = 0;
  int barrier_offset = 0;
  int landing_offset = 0;

  GemmLaunch launch;

  template <class Knobs>
  constexpr Plan(const Knobs& knobs, const GemmKind& kind)
      : a(knobs.tile_m, knobs.tile_k, kind.in, kind.a_k_major, knobs.cluster_n),
        b(knobs.tile_n, knobs.tile_k, kind.in, kind.b_k_major, knobs.cluster_m),
        rows(knobs.swap ? knobs.tile_n : knobs.tile_m),
        columns(knobs.swap ? knobs.tile_m : knobs.tile_n),
        row_blocks(rows / (kWgmmaRows * (knobs.turns ? 1 : knobs.consumers))),
        fragments(row_blocks * columns / 8),
        consumer_warps(4 * knobs.consumers),
        tile_warps(knobs.turns ? 4 : consumer_warps),
        output_columns(knobs.swap ? columns : kind.output_columns(columns)) {
    if (knobs.trim > 0) a.box.outer = knobs.trim;
    plan_chunks(knobs, kind);
    plan_layouts(knobs, kind);
    plan_fusion(knobs, kind);
    budget_registers(knobs, kind);
    plan_second_partial_sums(knobs);
    lay_out_shared_memory(knobs);
    describe_launch(knobs, kind);
  }

 private:
  template <class Knobs>
  constexpr void plan_chunks(const Knobs& knobs, const GemmKind& kind) {
    box_rows = chunk_rows = knobs.swap ? kind.output_columns(kWgmmaRows) : kWgmmaRows;
    if (size_of(kind.out) == 4) {
      group_columns = 8;
      box_columns = chunk_columns = kWideSpan;
      if (knobs.swap) box_rows = kWideSpan;
    } else {
      group_columns = 16 * kWgmmaRows / chunk_rows;
      chunk_columns = output_columns < 64 ? ceil_div(output_columns, group_columns) * group_columns : 64;
      box_columns = knobs.swap && columns < 64 ? columns
                    : output_columns % 16 == 0 ? widest_span(output_columns)
                                               : 8;
    }
    chunk_bytes = size_of(kind.out) * chunk_rows * chunk_columns;
    chunks = row_blocks * ceil_div(output_columns, chunk_columns);
  }

  template <class Knobs>
  constexpr void plan_layouts(const Knobs& knobs, const GemmKind& kind) {
    if (kind.in != Dtype::kTf32) return;
    rows_in_registers = !(knobs.swap ? b : a).k_major;
    transposes = !(knobs.swap ? a : b).k_major;
    if (rows_in_registers) products_in_group = row_blocks > 1 || knobs.tile_k > kSlabK ? 4 : 2;
    if (!transposes) return;
    // Beside consumers that need its registers, only the producers' warpgroup has room.
    const bool roomy =
        knobs.blocks == 1 && (knobs.consumers == 1 || (knobs.consumers == 2 && fragments <= 16));
    transposer_warps = roomy ? 6 : 2;
    producer_arrivals = producer_warps = kProducerWarps + transposer_warps;
  }

  template <class Knobs>
  constexpr void plan_fusion(const Knobs& knobs, const GemmKind& kind) {
    if (kind.reads_c)
      c_source = knobs.store != kStoreDirect ? kCStaged : fragments <= kEarlyFragments ? kCEarly : kCLate;
    if (c_source == kCStaged) {
      const int fit = (a.bytes + b.bytes) / (tile_warps / 4 * chunk_bytes);
      c_chunks_in_stage = fit > 1 ? fit : 1;
      c_steps = ceil_div(chunks, c_chunks_in_stage);
    }
    if (is_fp8(kind.in) && !kind.fast_sums) {
      // Small ones are all made at once, and waited for together.
      const int in_stage = knobs.tile_k / kSlabK * row_blocks;
      partial_sums = in_stage * columns <= 64 ? in_stage : 1;
    }
    if (kind.has_block_scales()) {
      column_scales = 2 * ceil_div(knobs.tile_n, 64);
      holds_scales = knobs.swap && 4 * fragments + partial_sums * columns * 3 / 4 <= 168;
      ++producer_warps;
      producer_arrivals += 32;
    }
    quantises = kind.scaling == Scaling::kDynamic && knobs.tile_m == kPieceRows;
    has_prepass = kind.scaling == Scaling::kDynamic && !quantises;
    if (quantises) {
      // In place of A's producer, each slab has a warp.
      producer_warps += knobs.tile_k / kSlabK - 1;
      producer_arrivals += 32 * knobs.tile_k / kSlabK - 1;
    }
  }

  // What the epilogue's terms take up, beside the accumulators, from before the main loop.
  template <class Knobs>
  constexpr int term_registers(const Knobs& knobs, const GemmKind& kind) const {
    const int factors = int{kind.scaling == Scaling::kRow};
    const int of_row = factors + int{kind.formula.uses(Op::kRowScale)};
    const int of_column =
        (factors + int{kind.bias}) * (kind.gated() ? 2 : 1) + int{kind.formula.uses(Op::kColumnScale)};
    const int down = 2 * row_blocks * (knobs.swap ? of_column : of_row);
    const int across = ceil_div(output_columns, 32) * (knobs.swap ? of_row : of_column);
    return down + across + (c_source == kCEarly ? 4 * fragments + 8 : 0);
  }

  // What the epilogue needs only while it runs.
  template <class Knobs>
  constexpr int epilogue_registers(const Knobs& knobs, const GemmKind& kind) const {
    const bool floats = size_of(kind.out) == 4;
    const int of_c = c_source == kCLate ? 56 : c_source == kCStaged ? (knobs.parts > 1 ? 16 : 8) : 0;
    const bool computes = kind.scaling == Scaling::kRow || kind.bias || kind.reads_c || !kind.formula.empty();
    const int precise = floats && !kind.formula.empty() ? 16 : 0;  // For erf and tanh.
    // A deferred tile's registers are free by then, and a large one has enough of them. A gated one has half
    // as many, which are too few for two biases and C.
    const int of_large_tile = kind.gated() && kind.bias && kind.reads_c ? 32 : 0;
    const int at_work =
        computes && (knobs.store != kStoreDeferred || fragments < 32) ? 24 + precise : of_large_tile;
    const int staging = knobs.store != kStoreDirect && floats ? 16 : 0;
    return of_c + at_work + staging + (kind.grouped && knobs.store == kStoreStaged ? 16 : 0);
  }

  template <class Knobs>
  constexpr void budget_registers(const Knobs& knobs, const GemmKind& kind) {
    const int deferred =
        knobs.store == kStoreDeferred ? kind.output_columns(size_of(kind.out) * fragments) : 0;
    const int partials = partial_sums * columns * (holds_scales ? 3 : 2) / 4;
    // The epilogue can have what only the main loop needs, unless it runs within that.
    const int in_loop = kind.in == Dtype::kF32 ? 12 * fragments + 16 * row_blocks + 24
                        : rows_in_registers    ? 8 * products_in_group + 8
                                               : partials;
    const int in_epilogue = epilogue_registers(knobs, kind);
    const int terms = term_registers(knobs, kind);
    const int of_held_tile = terms > 0 ? terms + in_epilogue : 0;
    const int busiest = knobs.store == kStoreBuffered ? in_loop + of_held_tile
                        : in_loop > in_epilogue       ? in_loop
                                                      : in_epilogue;
    const int of_scales = knobs.swap || knobs.tile_n > kScaleBlock ? column_scales : 0;
    registers = 4 * fragments + deferred + busiest + of_scales + 32 + terms + (kind.grouped ? 8 : 0);
    const int of_producers = quantises || transposes ? 64 : 0;
    if (registers < of_producers) registers = of_producers;
    // Each quarter of an SM has 512 registers for a lane, and takes every fourth warp.
    const int even_share = 512 / ceil_div((consumer_warps + producer_warps) * knobs.blocks, 4) / 8 * 8;
    moves_registers = registers > even_share - 8 && knobs.consumers > 1 && knobs.blocks == 1 &&
                      producer_warps <= 4 && !quantises;
    producer_registers = transposes                                                     ? 56
                         : registers > 232 && terms + in_epilogue == 0 && !kind.grouped ? 24
                                                                                        : 40;
    if (knobs.consumers == 3 && partial_sums > 0 && registers > 152) producer_registers = 32;
    // The block keeps what it had at launch: an even share for each warpgroup.
    const int at_launch = 512 / (knobs.consumers + 1) / 8 * 8 * (knobs.consumers + 1);
    const int moved = (at_launch - producer_registers) / knobs.consumers / 8 * 8;
    register_limit = moves_registers ? moved : even_share < 255 ? even_share : 255;
  }

  // Where registers are to spare, one slab is added up while the next is multiplied.
  template <class Knobs>
  constexpr void plan_second_partial_sums(const Knobs& knobs) {
    const int more = columns * (holds_scales ? 3 : 2) / 4;
    if (partial_sums != 1 || knobs.tile_k / kSlabK * row_blocks == 1 || registers + more > register_limit - 8)
      return;
    partial_sums = 2;
    registers += more;
  }

  template <class Knobs>
  constexpr void lay_out_shared_memory(const Knobs& knobs) {
    stage_bytes = a.bytes + b.bytes;
    chunk_buffers = knobs.store == kStoreDirect ? 0 : knobs.store == kStoreBuffered ? chunks : 2;
    reduction_slots = ceil_div(fragments * consumer_warps, knobs.split_k);
    const int all_stages = knobs.stages * stage_bytes;
    const int reduction = knobs.split_k > 1 ? knobs.split_k * reduction_slots * kFragmentBytes : 0;
    const int staging = knobs.consumers * chunk_buffers * chunk_bytes;
    // A small reduction buffer gets room of its own, which spares its blocks a cluster barrier after the main
    // loop.
    reduction_reuses_stages = reduction > 34 * 1024 && reduction <= all_stages;
    output_offset = reduction_reuses_stages ? 0 : all_stages;
    scale_offset = reduction_reuses_stages ? all_stages : all_stages + reduction + staging;
    const int scales = column_scales > 0 ? knobs.tile_k / kSlabK * (knobs.tile_m + column_scales) : 0;
    const int end_of_scales = scale_offset + 4 * knobs.stages * scales;
    unquantised_offset = ceil_div(end_of_scales, 16) * 16;
    barrier_offset = quantises
                         ? unquantised_offset + knobs.tile_k / kSlabK * kPiecesInFlight * kUnquantisedBytes
                         : end_of_scales;
    landing_offset = barrier_offset + 8 * (2 * knobs.stages + 1);
    launch.shared_bytes = landing_offset + (transposes ? 16 * knobs.stages : 0);
  }

  template <class Knobs>
  constexpr void describe_launch(const Knobs& knobs, const GemmKind& kind) {
    launch.kind = kind;
    launch.threads = 32 * consumer_warps + (moves_registers ? kWarpgroupThreads : 32 * producer_warps);
    launch.tile_m = knobs.tile_m;
    launch.tile_n = knobs.tile_n;
    launch.tile_k = 2 * knobs.tile_k / size_of(kind.in);
    launch.cluster_m = knobs.cluster_m;
    launch.cluster_n = knobs.cluster_n;
    launch.cluster_k = knobs.split_k;
    launch.band = knobs.band;
    // A reduction buffer is filled only once.
    launch.blocks_per_sm = knobs.persistent && knobs.split_k == 1 ? knobs.blocks : 0;
    // A kernel that lets the next one start at once must not itself start early: the next may be a
    // stranger's, and read what the kernel two back wrote before its own wait.
    launch.dependent_launch = knobs.pdl == kNextAfterWait || knobs.pdl == kNextAfterLoads;
    launch.separate_halves = kind.gated() && !is_fp8(kind.in);
    launch.takes_siblings = kind.allows_siblings();
    launch.max_parts = knobs.parts;
    launch.finish_threads = knobs.parts > 1 ? 32 * tile_warps : 0;
    launch.finish_blocks = knobs.parts > 1 ? fragments : 0;
    launch.prepass_threads = has_prepass ? kPrepassThreads : 0;
    if (!quantises) launch.a_box = a.box;
    launch.b_box = b.box;
    launch.a_alignment = 16;
    launch.b_alignment = 16;
    launch.min_k = 1;
    if (knobs.store == kStoreDirect) {
      launch.n_multiple = knobs.swap ? 1 : 2;
    } else {
      launch.n_multiple = 16 / size_of(kind.out);
      launch.d_box = knobs.swap ? Box{box_rows, box_columns} : Box{box_columns, box_rows};
    }
    launch.d_alignment = launch.n_multiple * size_of(kind.out);
    if (kind.gated()) launch.n_multiple = 16;
    if (c_source == kCStaged) {
      launch.c_box = launch.d_box;
      launch.c_alignment = 16;
    }
  }
};

}  // namespace tilehound::hopper
