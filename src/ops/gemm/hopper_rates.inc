// clang-format off
TILEHOUND_RATE(launch, 0.8694)              // From an ordinary kernel's end to this one's first instruction.
TILEHOUND_RATE(overlapped_launch, 0.17)   // The same with dependent launch, if blocks must wait for an SM...
TILEHOUND_RATE(hidden_launch, 0.08777)       // ...and if they are set up before the previous kernel ends.
TILEHOUND_RATE(cluster_launch, 0.12)     // More, for a cluster.
TILEHOUND_RATE(launch_per_block, 0.002262)
TILEHOUND_RATE(first_load, 1)          // Latency of the first stage, and of the last store.
TILEHOUND_RATE(load_latency, 0.7)        // Of a stage in steady state.
TILEHOUND_RATE(warm_latency, 0.5)        // The same if it was prefetched.
TILEHOUND_RATE(prefetch_gain, 0.1321)       // Off the first stage, if it was prefetched during the previous kernel.
TILEHOUND_RATE(overhang, 8.244e-05)        // For each element of a box that lies past K.
TILEHOUND_RATE(multicast_latency, 0.02)  // More for the first stage, for each doubling of its receivers.
TILEHOUND_RATE(cycle, 0.00056)           // Of the tensor cores.
TILEHOUND_RATE(chain_cycles, 23.55)         // Least time between wgmmas on one accumulator.
TILEHOUND_RATE(step_cycles, 2.558)          // A lone consumer's barrier work in each step.
TILEHOUND_RATE(box_cycles, 55.11)           // Issuing one TMA load.
TILEHOUND_RATE(sm_rate, 125000)          // Into one SM.
TILEHOUND_RATE(l2_rate, 8.219e+06)         // From L2, to all SMs.
TILEHOUND_RATE(multicast_cost, 0.03)      // Of a shared byte's load on L2, for each further receiver.
TILEHOUND_RATE(merged, 0.8)  // Share of a GPC's repeated loads that never reach L2...
TILEHOUND_RATE(merged_in_clusters, 0.5)  // ...and the same for a grid of clusters.
TILEHOUND_RATE(narrow_load, 0.4)  // More for a byte, for each further row that 128 bytes of a box take.
TILEHOUND_RATE(straddling, 0.2)  // More for a byte, if rows do not start on lines.
TILEHOUND_RATE(dram_share, 0.97)          // Of the device's sustained bandwidth.
TILEHOUND_RATE(write_cost, 1.015)          // Of a byte written, against one read.
TILEHOUND_RATE(l2_share, 0.5)           // Of L2 that holds operands for reuse.
TILEHOUND_RATE(direct_store_rate, 1.039e+04) // Of one SM.
TILEHOUND_RATE(swapped_store_rate, 1.533e+04)
TILEHOUND_RATE(staged_store_rate, 45000)
TILEHOUND_RATE(staged_store_latency, 0.06126)
TILEHOUND_RATE(narrow_store, 0.15)  // More, for each further box of a chunk...
TILEHOUND_RATE(short_store, 0.02)  // ...and the same with swapped operands.
TILEHOUND_RATE(turns_exposure, 0.03)  // Share of a store that the other consumer does not hide...
TILEHOUND_RATE(shared_exposure, 0.5)  // ...or the SM's other block.
TILEHOUND_RATE(deferred_exposure, 0.4)   // Share of a deferred store that the main loop does not hide.
TILEHOUND_RATE(tile_switch, 0.006947)
TILEHOUND_RATE(inbox_latency, 0.03267)
TILEHOUND_RATE(inbox_rate, 1.469e+04)
TILEHOUND_RATE(finish_latency, 1.663)
TILEHOUND_RATE(scratch_rate, 3.357e+06)
TILEHOUND_RATE(power_per_l2_byte, 4)   // Tensor time lost to power, in FLOPs, for a byte from L2...
TILEHOUND_RATE(power_per_dram_byte, 40)  // ...from DRAM...
TILEHOUND_RATE(power_per_shared_byte, 1) // ...and read by wgmma.
TILEHOUND_RATE(power_share, 1.2)         // The rate that power allows with no such bytes, over the sustained one.
TILEHOUND_RATE(power_per_idle_sm, 0.55)   // Share of a busy SM's tensor energy that an idle one still uses.
TILEHOUND_RATE(power_delay, 4)  // Until the clock has come down.
TILEHOUND_RATE(rerun, 2.697)               // A further wave of blocks that are not persistent.
TILEHOUND_RATE(crowding, 0.348)           // Lost when small blocks of two kernels spread unevenly over the SMs.
TILEHOUND_RATE(softness, 0.1683)           // How far a limit is felt before it is the largest.
