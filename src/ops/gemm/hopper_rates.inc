// clang-format off
TILEHOUND_RATE(launch, 1.0)              // From an ordinary kernel's end to this one's first instruction.
TILEHOUND_RATE(overlapped_launch, 0.6)   // The same with dependent launch, if blocks must wait for an SM...
TILEHOUND_RATE(hidden_launch, 0.3)       // ...and if they are set up before the previous kernel ends.
TILEHOUND_RATE(cluster_launch, 0.2)     // More, for a cluster.
TILEHOUND_RATE(launch_per_block, 0.001)
TILEHOUND_RATE(first_load, 1.4)          // Latency of the first stage, and of the last store.
TILEHOUND_RATE(load_latency, 0.6)        // Of a stage in steady state.
TILEHOUND_RATE(cycle, 0.0006)           // Of the tensor cores.
TILEHOUND_RATE(chain_cycles, 30)         // Least time between wgmmas on one accumulator.
TILEHOUND_RATE(step_cycles, 60)          // A lone consumer's barrier work in each step.
TILEHOUND_RATE(box_cycles, 60)           // Issuing one TMA load.
TILEHOUND_RATE(sm_rate, 125000)          // Into one SM.
TILEHOUND_RATE(l2_rate, 8.5e+06)         // From L2, to all SMs.
TILEHOUND_RATE(multicast_cost, 0.4)      // Of a shared byte's load on L2, for each further receiver.
TILEHOUND_RATE(dram_share, 1.0)          // Of the device's sustained bandwidth.
TILEHOUND_RATE(write_cost, 1.1)          // Of a byte written, against one read.
TILEHOUND_RATE(l2_share, 0.35)           // Of L2 that holds operands for reuse.
TILEHOUND_RATE(direct_store_rate, 25000) // Of one SM.
TILEHOUND_RATE(swapped_store_rate, 15000)
TILEHOUND_RATE(staged_store_rate, 55000)
TILEHOUND_RATE(staged_store_latency, 0.15)
TILEHOUND_RATE(deferred_exposure, 0.1)   // Share of a deferred store that the main loop does not hide.
TILEHOUND_RATE(tile_switch, 0.05)
TILEHOUND_RATE(inbox_latency, 0.4)
TILEHOUND_RATE(inbox_rate, 25000)
TILEHOUND_RATE(finish_latency, 1.6)
TILEHOUND_RATE(scratch_rate, 3000000)
TILEHOUND_RATE(power_per_l2_byte, 2.5)   // Tensor time lost to power, in FLOPs, for a byte from L2...
TILEHOUND_RATE(power_per_dram_byte, 25)  // ...from DRAM...
TILEHOUND_RATE(power_per_shared_byte, 3) // ...and read by wgmma.
TILEHOUND_RATE(power_share, 1.2)         // The rate that power allows with no such bytes, over the sustained one.
TILEHOUND_RATE(rerun, 1.0)               // A further wave of blocks that are not persistent.
TILEHOUND_RATE(crowding, 0.05)           // Lost when small blocks of two kernels spread unevenly over the SMs.
TILEHOUND_RATE(softness, 0.15)           // How far a limit is felt before it is the largest.
