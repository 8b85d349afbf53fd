// clang-format off
TILEHOUND_RATE(launch, 0.5552)              // From an ordinary kernel's end to this one's first instruction.
TILEHOUND_RATE(overlapped_launch, 0.08743)   // The same with dependent launch, if blocks must wait for an SM...
TILEHOUND_RATE(hidden_launch, 0.1985)       // ...and if they are set up before the previous kernel ends.
TILEHOUND_RATE(cluster_launch, 0.1227)     // More, for a cluster.
TILEHOUND_RATE(launch_per_block, 0.000806)
TILEHOUND_RATE(first_load, 1.2)          // Latency of the first stage, and of the last store.
TILEHOUND_RATE(load_latency, 0.9744)        // Of a stage in steady state.
TILEHOUND_RATE(prefetch_gain, 0.1148)       // Off the first stage, if it was prefetched during the previous kernel.
TILEHOUND_RATE(overhang, 3.218e-06)        // For each element of a box that lies past K.
TILEHOUND_RATE(multicast_latency, 0.09707)  // More for the first stage, for each doubling of its receivers.
TILEHOUND_RATE(cycle, 0.0005947)           // Of the tensor cores.
TILEHOUND_RATE(chain_cycles, 36.51)         // Least time between wgmmas on one accumulator.
TILEHOUND_RATE(step_cycles, 0.8019)          // A lone consumer's barrier work in each step.
TILEHOUND_RATE(box_cycles, 75.13)           // Issuing one TMA load.
TILEHOUND_RATE(sm_rate, 1.708e+05)          // Into one SM.
TILEHOUND_RATE(l2_rate, 1.118e+07)         // From L2, to all SMs.
TILEHOUND_RATE(multicast_cost, 0.004647)      // Of a shared byte's load on L2, for each further receiver.
TILEHOUND_RATE(merged, 0.6037)  // Share of a GPC's repeated loads that never reach L2...
TILEHOUND_RATE(merged_in_clusters, 0.1505)  // ...and the same for a grid of clusters.
TILEHOUND_RATE(narrow_load, 0.4886)  // More for a byte, for each further row that 128 bytes of a box take.
TILEHOUND_RATE(straddling, 0.2668)  // More for a byte, if rows do not start on lines...
TILEHOUND_RATE(splitting, 0.528)  // ...and if they do not start on sectors.
TILEHOUND_RATE(split_l2, 1.117)  // Such loads weigh this many times as much on L2.
TILEHOUND_RATE(hot_line, 0.001731)  // For each of their readers, in each 64 of K.
TILEHOUND_RATE(dram_latency, 0.8456)  // Of a lap of the ring, under load.
TILEHOUND_RATE(dram_softness, 0.5769)  // How far that is felt before it is the limit.
TILEHOUND_RATE(dram_share, 0.9931)          // Of the device's sustained bandwidth.
TILEHOUND_RATE(dram_scatter, 0.009412)  // More for a byte, for each time that a tile is as wide as it is deep.
TILEHOUND_RATE(write_cost, 1.003)          // Of a byte written, against one read.
TILEHOUND_RATE(l2_share, 0.7138)           // Of L2 that holds operands for reuse.
TILEHOUND_RATE(direct_store_rate, 1.223e+04) // Of one SM.
TILEHOUND_RATE(swapped_store_rate, 1.902e+04)
TILEHOUND_RATE(staged_store_rate, 5.28e+04)
TILEHOUND_RATE(staged_store_latency, 0.1047)
TILEHOUND_RATE(narrow_store, 0.1917)  // More, for each further box of a chunk...
TILEHOUND_RATE(short_store, 0.06535)  // ...and the same with swapped operands.
TILEHOUND_RATE(turns_exposure, 0.4842)  // Share of a store that the other consumer does not hide...
TILEHOUND_RATE(shared_exposure, 0.8244)  // ...or the SM's other block.
TILEHOUND_RATE(deferred_exposure, 1.19)   // Share of a deferred store that the main loop does not hide.
TILEHOUND_RATE(lag_gain, 0.25)  // Share of the last store that a lag hides.
TILEHOUND_RATE(formula, 4e-05)  // For each element of a tile that goes through a formula.
TILEHOUND_RATE(unevenness, 0.3)  // Of trimmed tiles, among the blocks.
TILEHOUND_RATE(tile_switch, 0.01872)
TILEHOUND_RATE(reduction_latency, 0.07611)
TILEHOUND_RATE(reduction_rate, 2.064e+04)
TILEHOUND_RATE(finish_latency, 1.865)
TILEHOUND_RATE(scratch_rate, 5.244e+06)
TILEHOUND_RATE(power_per_l2_byte, 0.455)   // Tensor time lost to power, in FLOPs, for a byte from L2...
TILEHOUND_RATE(power_per_dram_byte, 24.09)  // ...from DRAM...
TILEHOUND_RATE(power_per_shared_byte, 0.7089) // ...and read by wgmma.
TILEHOUND_RATE(power_share, 0.9765)         // The rate that power allows with no such bytes, over the sustained one.
TILEHOUND_RATE(power_delay, 8.069)  // Until the clock has come down.
TILEHOUND_RATE(rerun, 1.775)               // A further wave of blocks that are not persistent.
TILEHOUND_RATE(crowding, 0.07225)           // Lost when small blocks of two kernels spread unevenly over the SMs.
TILEHOUND_RATE(throttling, 0.7322)  // The clock falls with this power of the excess.
TILEHOUND_RATE(ramp, 0.3182)  // Share of the first lap's DRAM time that passes before the first product.
TILEHOUND_RATE(step_softness, 0.07212)  // As the last, between an SM's loads and its products...
TILEHOUND_RATE(lap_softness, 0.01926)  // ...and between those and the ring's latency.
TILEHOUND_RATE(softness, 0.1595)           // How far a limit is felt before it is the largest.
TILEHOUND_RATE(promotion, 1.471)  // FP8: cycles to add up each of a thread's partial sums...
TILEHOUND_RATE(swapped_promotion, 8.624)  // ...which are more with swapped block scales...
TILEHOUND_RATE(unheld_promotion, 10)  // ...and more still if registers cannot hold those.
TILEHOUND_RATE(promotion_softness, 0.2317)  // Between one consumer's time and the tensor cores'.
TILEHOUND_RATE(promotion_writes, 0.3381)  // Share of a stage's bytes that take shared memory from the products.
TILEHOUND_RATE(promotion_held, 1.224)  // Steps for which a consumer keeps a stage.
TILEHOUND_RATE(buffered_exposure, 0.8077)  // Share of a buffered store that the main loop does not hide.
TILEHOUND_RATE(power_of_scales, 0.1105)  // More power for a product, with block scales.
TILEHOUND_RATE(ffma, 12.67)  // Exact f32: a warp's cycles in a slab for each column of 64 rows...
TILEHOUND_RATE(ffma_column, 16.52)  // ...for reading a column...
TILEHOUND_RATE(ffma_rows, 45.12)  // ...for reading 64 rows...
TILEHOUND_RATE(ffma_strided_rows, 86.94)  // ...and the same if K is not contiguous in them.
TILEHOUND_RATE(ffma_step, 36.21)  // Cycles of a step's barriers.
TILEHOUND_RATE(register_wait, 153.3)  // TF32: cycles to load a group of products into registers...
TILEHOUND_RATE(register_load, 10.84)  // ...and for each product in it.
TILEHOUND_RATE(register_contention, 4.89)  // Cycles that a product's loads take from the others.
TILEHOUND_RATE(square_cycles, 393.4)  // Of a warp that transposes a square...
TILEHOUND_RATE(square_wait, 351.9)  // ...and for each step.
TILEHOUND_RATE(square_contention, 74.12)  // Cycles that a square takes from the products.
TILEHOUND_RATE(transposing_latency, 0.4828)  // More for a stage.
TILEHOUND_RATE(quantising_cycles, 957)  // Dynamic scales: of a step that quantises its A.
TILEHOUND_RATE(quantising_start, 0.2556)  // More for a tile's first stage.
TILEHOUND_RATE(prepass_latency, 1.117)  // Of a kernel that quantises A first...
TILEHOUND_RATE(prepass_rate, 4e+06)  // ...and its rate.
TILEHOUND_RATE(idle_sms, 0.07683)  // More for a byte from DRAM, if all SMs were idle...
TILEHOUND_RATE(shallow_stage, 0.02121)  // ...and with stages of one slab.
