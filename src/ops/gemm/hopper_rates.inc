// clang-format off
TILEHOUND_RATE(launch, 0.6165)              // From an ordinary kernel's end to this one's first instruction.
TILEHOUND_RATE(overlapped_launch, 0.08743)   // The same with dependent launch, if blocks must wait for an SM...
TILEHOUND_RATE(hidden_launch, 0.2159)       // ...and if they are set up before the previous kernel ends.
TILEHOUND_RATE(cluster_launch, 0.1347)     // More, for a cluster.
TILEHOUND_RATE(launch_per_block, 0.000749)
TILEHOUND_RATE(first_load, 1.2)          // Latency of the first stage, and of the last store.
TILEHOUND_RATE(load_latency, 0.9744)        // Of a stage in steady state.
TILEHOUND_RATE(prefetch_gain, 0.1148)       // Off the first stage, if it was prefetched during the previous kernel.
TILEHOUND_RATE(overhang, 2.273e-05)        // For each element of a box that lies past K.
TILEHOUND_RATE(multicast_latency, 0.09707)  // More for the first stage, for each doubling of its receivers.
TILEHOUND_RATE(cycle, 0.0006046)           // Of the tensor cores.
TILEHOUND_RATE(chain_cycles, 34.8)         // Least time between wgmmas on one accumulator.
TILEHOUND_RATE(step_cycles, 0.8019)          // A lone consumer's barrier work in each step.
TILEHOUND_RATE(box_cycles, 55.11)           // Issuing one TMA load.
TILEHOUND_RATE(sm_rate, 1.68e+05)          // Into one SM.
TILEHOUND_RATE(l2_rate, 1.137e+07)         // From L2, to all SMs.
TILEHOUND_RATE(multicast_cost, 0.004647)      // Of a shared byte's load on L2, for each further receiver.
TILEHOUND_RATE(merged, 0.6037)  // Share of a GPC's repeated loads that never reach L2...
TILEHOUND_RATE(merged_in_clusters, 0.1232)  // ...and the same for a grid of clusters.
TILEHOUND_RATE(narrow_load, 0.4886)  // More for a byte, for each further row that 128 bytes of a box take.
TILEHOUND_RATE(straddling, 0.2088)  // More for a byte, if rows do not start on lines...
TILEHOUND_RATE(splitting, 0.3475)  // ...and if they do not start on sectors.
TILEHOUND_RATE(split_l2, 1.317)  // Such loads weigh this many times as much on L2.
TILEHOUND_RATE(hot_line, 0.001569)  // For each of their readers, in each 64 of K.
TILEHOUND_RATE(dram_latency, 0.8456)  // Of a lap of the ring, under load.
TILEHOUND_RATE(dram_softness, 0.5769)  // How far that is felt before it is the limit.
TILEHOUND_RATE(dram_share, 0.9931)          // Of the device's sustained bandwidth.
TILEHOUND_RATE(dram_scatter, 0.012)  // More for a byte, for each time that a tile is as wide as it is deep.
TILEHOUND_RATE(write_cost, 1.055)          // Of a byte written, against one read.
TILEHOUND_RATE(l2_share, 0.7138)           // Of L2 that holds operands for reuse.
TILEHOUND_RATE(direct_store_rate, 1.333e+04) // Of one SM.
TILEHOUND_RATE(swapped_store_rate, 2.242e+04)
TILEHOUND_RATE(staged_store_rate, 5.556e+04)
TILEHOUND_RATE(staged_store_latency, 0.0607)
TILEHOUND_RATE(narrow_store, 0.1738)  // More, for each further box of a chunk...
TILEHOUND_RATE(short_store, 0.08332)  // ...and the same with swapped operands.
TILEHOUND_RATE(turns_exposure, 0.4165)  // Share of a store that the other consumer does not hide...
TILEHOUND_RATE(shared_exposure, 0.8244)  // ...or the SM's other block.
TILEHOUND_RATE(deferred_exposure, 1.369)   // Share of a deferred store that the main loop does not hide.
TILEHOUND_RATE(lag_gain, 0.25)  // Share of the last store that a lag hides.
TILEHOUND_RATE(formula, 4e-05)  // For each element of a tile that goes through a formula.
TILEHOUND_RATE(unevenness, 0.3)  // Of trimmed tiles, among the blocks.
TILEHOUND_RATE(tile_switch, 0.04626)
TILEHOUND_RATE(inbox_latency, 0.07611)
TILEHOUND_RATE(inbox_rate, 2.016e+04)
TILEHOUND_RATE(finish_latency, 1.835)
TILEHOUND_RATE(scratch_rate, 5.616e+06)
TILEHOUND_RATE(power_per_l2_byte, 0.455)   // Tensor time lost to power, in FLOPs, for a byte from L2...
TILEHOUND_RATE(power_per_dram_byte, 24.09)  // ...from DRAM...
TILEHOUND_RATE(power_per_shared_byte, 0.7089) // ...and read by wgmma.
TILEHOUND_RATE(power_share, 0.9765)         // The rate that power allows with no such bytes, over the sustained one.
TILEHOUND_RATE(power_delay, 8.069)  // Until the clock has come down.
TILEHOUND_RATE(rerun, 1.901)               // A further wave of blocks that are not persistent.
TILEHOUND_RATE(crowding, 0.07225)           // Lost when small blocks of two kernels spread unevenly over the SMs.
TILEHOUND_RATE(throttling, 0.7322)  // The clock falls with this power of the excess.
TILEHOUND_RATE(ramp, 0.3198)  // Share of the first lap's DRAM time that passes before the first product.
TILEHOUND_RATE(step_softness, 0.07212)  // As the last, between an SM's loads and its products...
TILEHOUND_RATE(lap_softness, 0.01926)  // ...and between those and the ring's latency.
TILEHOUND_RATE(softness, 0.1621)           // How far a limit is felt before it is the largest.
