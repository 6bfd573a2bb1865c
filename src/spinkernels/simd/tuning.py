"""Choices that were fastest on some CPU. Any of them gives right results on every other."""

from dataclasses import dataclass, replace

_KIB, _MIB = 1024, 1024 * 1024


@dataclass(frozen=True)
class Tuning:
    #: The CPU on which these choices were measured.
    measured_on: str = "none"

    #: The first-level data cache.
    first_cache_bytes: int = 32 * _KIB
    #: A call that moves more than this has left the second-level cache.
    second_cache_bytes: int = 1 * _MIB
    #: Up to this size, prefetching the next row only pushes the current one out of the first cache.
    near_bytes: int = 16 * _MIB
    #: When a call moves more than this, its result would leave the caches before it was read.
    streaming_bytes: int = 48 * _MIB
    #: The same for a transpose, which then needs a buffer of a third of a megabyte or more.
    streaming_transpose_bytes: int = 48 * _MIB
    #: From this size `StreamedCopy`, which needs none, is used where it can be.
    streamed_lines_bytes: int | None = None
    #: The lines that it writes to a row at one visit. With more, it reads more rows side by side.
    #: With one, Zen 5 takes up to two thirds longer where the result's rows compete for cache sets.
    streamed_lines_together: int = 1
    #: Whether `StreamedCopy` takes short rows too: any source's, and a result's if they adjoin.
    streams_short_rows: bool = False
    #: Whether it is slow to stream short pieces of rows that start anywhere in their cache lines.
    #: A transpose of large elements then takes tall half lines if it can, or else square tiles.
    avoids_short_streams: bool = False
    #: For half types, whose arithmetic hides ordinary stores, it multiplies `streaming_bytes`.
    half_streaming_factor: float = 1
    #: The hardware prefetches about this many rows at once.
    streams_followed: int = 32

    #: One core draws faster on memory if a far input is prefetched this many pages at a time.
    pages_side_by_side: int = 1
    #: Whether a far norm's prefetches do next to nothing if their addresses come from a spill.
    prefetches_need_registers: bool = False
    #: How far ahead a Hadamard prefetches from the outer caches into the first-level one.
    near_ahead_bytes: int = 0
    #: The same for a norm, and for the input of one that writes aligned lines, which is far.
    norms_ahead_bytes: int = 0
    far_norms_ahead_bytes: int = 0
    #: Whether the next row is prefetched while a result is stored past the caches. On Intel cores
    #: the two compete for the same few buffers, so that is left to the stage's arithmetic.
    prefetches_while_streaming: bool = True
    #: Whether a stage that reads in order, as a quantiser does, prefetches a far input meanwhile.
    prefetches_in_order: bool = False
    #: Whether to prefetch the part-filled lines of a streamed piece, which later stores wait for.
    prefetches_stream_ends: bool = False
    #: Whether streaming overlaps arithmetic: a gate or a long norm stores past the caches itself,
    #: and a Hadamard streams each row during the next. Otherwise the two take turns, row by row.
    streams_as_it_computes: bool = False
    #: The same for a gate alone, and only where its result is streamed.
    streams_from_gates: bool = False
    #: The same for just a Hadamard, but of any float type, and also at the end of a chain. It keeps
    #: one pace through all its passes, since on Intel cores a burst leaves no buffer for the input.
    streams_in_every_pass: bool = False
    #: Whether a call in place, which streams nothing, prefetches the next row in order instead.
    refetches_in_place: bool = False
    #: The steps of a shorter Hadamard are too small to stream between.
    shortest_gradual_bytes: int = 512

    #: A store that straddles cache lines costs two, and with wide vectors every other one does.
    aligns_stores: bool = False
    #: Whether gates and norms take the measures in `aliasing.py`.
    avoids_aliasing: bool = False
    #: Whether a masked store is cheap. AVX2's is slow on AMD cores, and elsewhere LLVM would branch
    #: for each lane.
    masks_stores: bool = False
    #: x86 reads operands from memory and has separate ports for stores, so a few spills cost less
    #: than a further pass. On Arm each takes a turn on the vector pipes.
    spills_cheaply: bool = True
    #: To swap a vector's halves LLVM picks vpermpd, which is two operations on AMD cores. Given
    #: two sources it picks vperm2f128, which is one.
    swaps_halves_from_two: bool = False
    #: On AMD cores multiply-adds compete with both shuffles and stores, but hardly with additions.
    #: So a Hadamard transform's first pass leaves two of its stages between lanes to later ones.
    spreads_shuffles: bool = False
    #: With 64-byte vectors an AMD core's adders are the limit. So where the multipliers have time,
    #: they take a butterfly's sum.
    adds_on_multipliers: bool = False
    #: There a gate's multipliers are the limit. Looking up part of its exponential takes as many
    #: instructions, but a third of the multiply-adds go to other pipes. It needs 16 lanes.
    looks_up_exp: bool = False
    #: Whether a half type's exponential, and bfloat16 GLU's division, call the instructions in
    #: `avx512.py`. It needs 16 lanes.
    scales_exp: bool = False
    #: How far ahead a gate prefetches its inputs. It costs nothing where they are near.
    gates_ahead_bytes: int = 0
    #: How far ahead it prefetches its result, for the reason under `prefetches_result_rows`.
    gate_results_ahead_bytes: int = 0
    #: LLVM lets some chains of an unrolled polynomial run ahead, and AMD's scheduler, which looks
    #: at fewer instructions than LLVM assumes, then finds too little to do.
    interleaves_chains: bool = False
    #: On AMD cores, narrowing to float16 straight into memory takes twice as long as in two steps.
    converts_in_registers: bool = False
    #: On Intel cores it spares a shuffle, so each vector is stored on its own.
    narrows_into_memory: bool = False
    #: Whether to call the instructions in `avx2.py`, which LLVM does not find by itself.
    uses_avx2_integers: bool = False
    #: On Intel cores stores that miss the first cache wait for one another, and prefetches do not.
    #: So a transpose prefetches the next line of each row that it writes, and a product its tile.
    prefetches_result_rows: bool = False
    #: AMD's prefetcher loses a transpose's many short streams. So a staged one prefetches both
    #: arrays into the second-level cache, and so does any other beyond this many bytes moved.
    prefetched_transpose_bytes: int | None = None
    #: Up to this many bytes moved, a staged transpose is faster if it leaves out its prefetches.
    unprefetched_staging_bytes: int = 0
    #: Up to this many, it is not staged just because its result's rows compete for cache sets.
    unstaged_crowded_bytes: int = 4 * _MIB
    #: Elements of 8 bytes take few instructions to transpose, so beyond this many staging loses.
    most_staged_wide_bytes: int = 8 * _MIB
    #: Whether a transpose's tiles are long strips of the source, which its prefetcher can follow.
    #: They also serve most arrays whose rows compete for cache sets, with `Method.WIDE_LINES`.
    transposes_in_strips: bool = False
    #: Whether a near strip prefetches its source, once that has left the second-level cache. It
    #: gains most while the third is crowded. Prefetching its result too would lose that again.
    prefetches_strips: bool = False
    #: Whether `Method.WHOLE_LINES` is used. It trades loads and stores for shuffles.
    transposes_whole_lines: bool = False
    #: Whether `Method.HALF_LINES` is used. It suits a CPU whose 64-byte shuffles are dear.
    transposes_half_lines: bool = False
    #: Whether it serves just the results whose rows do not all start alike in their cache lines,
    #: however short those rows are.
    half_lines_only_skewed: bool = False
    #: Up to this length, the result's rows share many lines with each other, which a tile visits
    #: first and last. So it is lower, to keep them in the first-level cache.
    short_half_lines_bytes: int = 0
    #: On Zen 4, whose first-level cache has only 8 ways, whole and half lines take half as long
    #: again where the source's rows fall in one set.
    avoids_crowded_source: bool = False
    #: Whether such a source, or one of few rows, is read along its rows. That leaves a line open
    #: in each of many rows of the result.
    follows_crowded_source: bool = False
    #: Whether whole and half lines may take a tile's blocks in diagonals, so that each block falls
    #: in other cache sets than the one before, in both arrays.
    transposes_in_diagonals: bool = False
    #: Whether small elements go to rows that share one cache set in runs of several lines, from a
    #: buffer. A staged tile of 2-byte elements then writes whole lines, too.
    writes_longer_runs: bool = False
    #: Whether up to 8 channels are mixed and separated by permuting whole cache lines, in place of
    #: many short loads or stores. It takes fast 64-byte shuffles.
    transposes_channel_lines: bool = False
    #: How far ahead a transpose prefetches pixels that adjoin, or 0 if it leaves that to the
    #: hardware, which loses a stream that is read in many short pieces.
    pixels_ahead_bytes: int = 0
    #: From this many bytes moved, a permute of long runs may read in order, not write in order.
    runs_follow_source_bytes: int | None = None
    #: Whether runs of up to a few lines are read from a few rows at a time. Taking either array in
    #: order is up to four times slower where the other's rows compete for cache sets.
    bands_short_runs: bool = False
    #: Whether `Method.BANDS` is used.
    transposes_in_bands: bool = False
    #: Up to this length, a half type's norm measures the next row before it writes this one. Such
    #: a row is too short to hide the wait for its own sums, square root and division.
    longest_norm_measured_early: int = 0
    #: Whether a longer one is like float32's: it writes a row while it measures the next. That
    #: needs the whole steps of `avoids_aliasing`, or bfloat16 takes half as long again.
    overlaps_half_norms: bool = False
    #: A long row's end is still in the first-level cache after it is measured, so start there.
    writes_norms_backwards: bool = False
    #: From this length, a norm's rows push its weight and bias out of the first-level cache. So
    #: they are written in pairs.
    shortest_paired_norm: int | None = None
    #: Whether four go together instead, where the length allows. That takes 32 registers.
    writes_norms_in_teams: bool = False
    #: From this length, a row is written while the next is measured even beyond `near_bytes`. The
    #: prefetcher is faster in place, before another stage, and on AMD cores for shorter rows.
    shortest_overlapped_far_norm: int | None = None
    #: Far from the caches, a norm reads and writes rows this long in one loop, with aligned stores.
    #: In a shorter row, the two ends take as long as that saves.
    shortest_aligned_norm_bytes: int | None = None
    #: Whether half types do so too, where their result is streamed.
    aligns_half_norms: bool = False

    #: Short blocks go through a Hadamard's first pass together, up to this many vectors. Alone,
    #: each is one chain of shuffles and multiply-adds that wait for each other.
    first_pass_vectors: int = 1
    #: Transforms of two passes take each pass together, up to this many bytes. Alone, a short
    #: one's second pass waits for the stores of its first.
    batched_transform_bytes: int = 0
    #: This many of a pass's vectors go through its stages in step. With more, the loads, shuffles
    #: and additions come in runs that are too long for AMD's scheduler to overlap.
    vectors_in_step: int = 16
    #: Whether int16 is split into its even and odd elements, as bfloat16 is. AVX-512 can instead
    #: narrow with saturation, straight into memory.
    pairs_int16: bool = True
    #: From this size of row, a Hadamard's passes work in the result. That keeps scratch out of the
    #: first-level cache, at the cost of unaligned stores.
    output_row_bytes: int | None = None
    #: Whether those stores are aligned in a short row too. On Zen 4 it costs what it saves.
    aligns_near_passes: bool = False
    #: Whether a Hadamard prefetches the next row within `near_bytes` too. It gains most while the
    #: third-level cache is crowded.
    prefetches_next_row: bool = False
    #: Except up to this many bytes moved, for its input and for its result. On Intel cores,
    #: prefetching what is near costs a tenth.
    unprefetched_row_bytes: tuple[int, int] = (0, 0)
    #: Whether, in a long row, it prefetches the next block, beyond the larger of those sizes.
    prefetches_next_block: bool = False
    #: From this size a row's last pass waits for memory, which hides the evictions of the widest
    #: radix. That leaves less for the passes in the third-level cache.
    widest_last_pass_bytes: int | None = None
    #: From this size a row's last two passes go together instead. See `Stack`. Time it on many
    #: allocations: on Ice Lake it saves a tenth on some, and costs a quarter on others.
    stacked_row_bytes: int | None = None
    #: Whether long rows, and axes other than the last, go by `HadamardTrip`. See `plan_trips`.
    transforms_in_trips: bool = False
    #: Whether they do so even where the array is near, or where several trips would replace wide
    #: strips. On Zen 5 that loses more often than it gains.
    prefers_trips: bool = False
    #: Whether a single pass is a trip where those two give none: across a few rows, or as the last
    #: along a row that threads share. With 32-byte vectors, rolling trips are the slower way.
    #: On different chiplets, threads can lose by exchanging the row, until `payoff.py` rests them.
    takes_plain_trips: bool = False
    #: Whether a rolling trip stores past the caches in place too. Rows that compete for cache sets
    #: have left them by then, and would be fetched again. It then serves a later trip as well.
    streams_trips_in_place: bool = False
    #: A rolling trip may take more than two passes, if its panel is at most this large.
    tallest_panel_bytes: int = 0
    #: A Hadamard's last pass stores out of order, with too little arithmetic to hide the cache
    #: misses. So a result in scratch waits there, and is stored in order in the next first pass.
    delays_results: bool = False
    #: The same for int16 alone, whose last pass has the most to do.
    delays_int16: bool = False
    #: How far ahead a Hadamard along another axis prefetches its input.
    strip_rows_ahead: int = 8
    #: Its strip may outgrow the second-level cache up to this size, to take more of each row.
    widened_strip_bytes: int = 0
    #: Whether a strip's first pass reads the array itself, and its scratch is padded so that later
    #: ones can be as wide. It then pays to take a kilobyte of each row.
    fuses_strips: bool = False
    #: Up to this order a base matrix is spelled out in the code. Above it, a loop keeps the time
    #: to compile short.
    largest_unrolled_order: int = 40
    #: The groups whose sums are held at once while each output of a base matrix takes its terms.
    #: A few spill, which costs less than storing the totals more often. With 0, all are loaded.
    groups_in_registers: int = 0
    #: Whether they are loaded all the same for Williamson's matrices, which have no borders.
    tiles_without_borders: bool = False
    #: Where they are loaded, whether every other output of a tile adds them on the multipliers.
    multiplies_totals: bool = False

    #: The product's tile for many tokens, as panels and tokens. Its sums fill the registers.
    staged_tile: tuple[int, int] = (1, 2)
    #: Up to this many tokens, weights are unpacked in registers and not into scratch.
    most_direct_tokens: int = 4
    #: With VNNI, a direct tile of up to this many tokens takes `ScaledDots`, below 8 bits.
    most_scaled_tokens: int = 1
    #: Unpacked weights share the first-level cache with the tokens that stream through it.
    staged_weight_bytes: int = 16 * _KIB
    #: For each group, a staged tile prefetches this many lines of each panel. With one, the few
    #: tiles of a short prompt leave some of the weight unfetched.
    staged_prefetches: int = 1
    #: The tokens that share one unpacking of the weight.
    token_block_bytes: int = 512 * _KIB
    #: A few tokens read this many panels side by side, or as many as the registers have sums for.
    weight_streams: int = 1
    #: At least this many at 8 bits, if the tokens fill a tile. Their loads are then the limit.
    eight_bit_streams: int = 1
    #: How far ahead of a few tokens the weight is prefetched, in all those streams together.
    weights_ahead_bytes: int = 2 * _KIB
    #: Whether those prefetches go between a group's steps, and not in one burst before them.
    spreads_weight_prefetches: bool = False
    #: One token does so little else that AMD's own prefetcher is faster when it is left alone.
    prefetches_for_one_token: bool = True
    #: A larger model's weights would only push all else out of the caches, so they are prefetched
    #: past them. Then they stay far, so this must exceed the largest cache that such a CPU has.
    #: Their page table is prefetched too. Below 8 bits, one token is then a `ScatteredToken`,
    #: which from a cache would cost up to a tenth.
    largest_cached_model_bytes: int | None = None
    #: The cache level into which attention prefetches its next page.
    page_cache_level: int = 1
    #: For several tokens, in this many streams. Each takes an instruction in the innermost loop.
    prompt_page_streams: int = 1
    #: One token leaves this much of each stream's end to the hardware prefetcher. That runs about
    #: as far ahead and, unlike an instruction, holds none of the first cache's few buffers.
    page_tail_bytes: int = 0

    def streams(self, moved_bytes: int, item_bytes: int) -> bool:
        """Whether a transform or a row op of this size stores its result past the caches."""
        factor = self.half_streaming_factor if item_bytes == 2 else 1
        return moved_bytes > factor * self.streaming_bytes


AVX2_TUNING = Tuning(
    "AMD Zen 3",
    streaming_bytes=30 * _MIB,
    half_streaming_factor=1.6,
    near_ahead_bytes=1 * _KIB,
    prefetches_in_order=True,
    prefetches_stream_ends=True,
    streams_as_it_computes=True,
    aligns_stores=True,
    swaps_halves_from_two=True,
    spreads_shuffles=True,
    gates_ahead_bytes=2 * _KIB,
    interleaves_chains=True,
    converts_in_registers=True,
    uses_avx2_integers=True,
    unprefetched_staging_bytes=12 * _MIB,
    transposes_in_strips=True,
    prefetches_strips=True,
    runs_follow_source_bytes=12 * _MIB,
    bands_short_runs=True,
    transposes_in_bands=True,
    longest_norm_measured_early=768,
    shortest_paired_norm=2048,
    shortest_overlapped_far_norm=4096,
    shortest_aligned_norm_bytes=8 * _KIB,
    batched_transform_bytes=2 * _KIB,
    output_row_bytes=32 * _KIB,
    aligns_near_passes=True,
    prefetches_next_block=True,
    takes_plain_trips=True,
    widened_strip_bytes=4 * _MIB,
    fuses_strips=True,
    multiplies_totals=True,
    staged_tile=(1, 4),
    most_direct_tokens=8,
    staged_weight_bytes=24 * _KIB,
    weight_streams=2,
    weights_ahead_bytes=3 * _KIB,
    spreads_weight_prefetches=True,
    page_tail_bytes=1536,
)
# Its CPUs are laptops and desktops. So it takes no size or threshold of the server's outer caches.
INTEL_AVX2_TUNING = replace(
    AVX2_TUNING,
    measured_on="Intel Ice Lake without AVX-512",
    norms_ahead_bytes=1 * _KIB,
    far_norms_ahead_bytes=1 * _KIB,
    avoids_aliasing=True,
    gates_ahead_bytes=0,
    gate_results_ahead_bytes=2 * _KIB,
    converts_in_registers=False,
    prefetches_result_rows=True,
    prefetches_strips=False,
    bands_short_runs=False,
    longest_norm_measured_early=384,
    overlaps_half_norms=True,
    shortest_paired_norm=2560,
    shortest_overlapped_far_norm=1,
    output_row_bytes=None,
    fuses_strips=False,
    weight_streams=4,
    weights_ahead_bytes=8 * _KIB,
)
# With VNNI, unpacking costs as much as multiplying four tokens, so staging pays sooner. The CPUs
# that have it but not AVX-512 are Intel's.
AVX2_VNNI_TUNING = replace(INTEL_AVX2_TUNING, most_direct_tokens=4, most_scaled_tokens=4)
_SHARED_BY_AVX512 = Tuning(
    streaming_bytes=24 * _MIB,
    prefetches_in_order=True,
    prefetches_stream_ends=True,
    aligns_stores=True,
    masks_stores=True,
    transposes_half_lines=True,
    transposes_in_bands=True,
    longest_norm_measured_early=1024,
    shortest_paired_norm=2560,
    first_pass_vectors=8,
    output_row_bytes=0,
    prefetches_next_row=True,
    prefetches_next_block=True,
    widened_strip_bytes=4 * _MIB,
    largest_unrolled_order=76,
    groups_in_registers=4,
    staged_weight_bytes=24 * _KIB,
)
AVX512_TUNING = replace(
    _SHARED_BY_AVX512,
    measured_on="Intel Ice Lake",
    near_bytes=24 * _MIB,
    streamed_lines_bytes=24 * _MIB,
    pages_side_by_side=4,
    near_ahead_bytes=1 * _KIB,
    norms_ahead_bytes=1 * _KIB,
    far_norms_ahead_bytes=1 * _KIB,
    prefetches_while_streaming=False,
    streams_from_gates=True,
    streams_in_every_pass=True,
    scales_exp=True,
    narrows_into_memory=True,
    gate_results_ahead_bytes=2 * _KIB,
    prefetches_result_rows=True,
    unstaged_crowded_bytes=512 * _KIB,
    short_half_lines_bytes=256,
    longest_norm_measured_early=384,
    overlaps_half_norms=True,
    avoids_aliasing=True,
    shortest_overlapped_far_norm=1,
    shortest_aligned_norm_bytes=1 * _KIB,
    aligns_half_norms=True,
    pairs_int16=False,
    aligns_near_passes=True,
    unprefetched_row_bytes=(1 * _MIB, 8 * _MIB),
    widest_last_pass_bytes=8 * _MIB,
    transforms_in_trips=True,
    prefers_trips=True,
    delays_results=True,
    tiles_without_borders=True,
    staged_tile=(3, 8),
    most_direct_tokens=8,
    token_block_bytes=1100 * _KIB,
    weight_streams=4,
    weights_ahead_bytes=8 * _KIB,
    prompt_page_streams=4,
    page_tail_bytes=1280,
)
_SHARED_BY_WIDE_ZENS = replace(
    _SHARED_BY_AVX512,
    adds_on_multipliers=True,
    looks_up_exp=True,
    transposes_whole_lines=True,
    runs_follow_source_bytes=0,
    stacked_row_bytes=16 * _MIB,
    strip_rows_ahead=24,
    staged_tile=(2, 8),
    most_direct_tokens=8,
    token_block_bytes=1400 * _KIB,
    weights_ahead_bytes=6 * _KIB,
)
ZEN4_TUNING = replace(
    _SHARED_BY_WIDE_ZENS,
    measured_on="AMD Zen 4",
    spreads_shuffles=True,
    prefetched_transpose_bytes=6 * _MIB,
    avoids_crowded_source=True,
    writes_norms_backwards=True,
    vectors_in_step=4,
    spreads_weight_prefetches=True,
    prefetches_for_one_token=False,
    page_cache_level=2,
)
ZEN5_TUNING = replace(
    _SHARED_BY_WIDE_ZENS,
    measured_on="AMD Zen 5",
    streaming_transpose_bytes=24 * _MIB,
    streamed_lines_bytes=24 * _MIB,
    streamed_lines_together=2,
    streams_short_rows=True,
    pages_side_by_side=4,
    prefetches_need_registers=True,
    near_ahead_bytes=1 * _KIB,
    far_norms_ahead_bytes=4 * _KIB,
    streams_from_gates=True,
    streams_in_every_pass=True,
    shortest_gradual_bytes=128,
    refetches_in_place=True,
    gates_ahead_bytes=2 * _KIB,
    gate_results_ahead_bytes=2 * _KIB,
    half_lines_only_skewed=True,
    follows_crowded_source=True,
    transposes_in_diagonals=True,
    writes_longer_runs=True,
    transposes_channel_lines=True,
    pixels_ahead_bytes=3 * _KIB,
    writes_norms_in_teams=True,
    most_staged_wide_bytes=24 * _MIB,
    avoids_short_streams=True,
    bands_short_runs=True,
    shortest_aligned_norm_bytes=8 * _KIB,
    aligns_half_norms=True,
    pairs_int16=False,
    aligns_near_passes=True,
    transforms_in_trips=True,
    takes_plain_trips=True,
    streams_trips_in_place=True,
    tallest_panel_bytes=4 * _MIB,
    delays_int16=True,
    fuses_strips=True,
    tiles_without_borders=True,
    most_direct_tokens=16,
    most_scaled_tokens=8,
    staged_prefetches=2,
    eight_bit_streams=2,
    largest_cached_model_bytes=128 * _MIB,
    prefetched_transpose_bytes=12 * _MIB,
    unprefetched_staging_bytes=10 * _MIB,
    unprefetched_row_bytes=(1 * _MIB, 8 * _MIB),
)
ARM_TUNING = Tuning(spills_cheaply=False)
DOTPROD_TUNING = Tuning(spills_cheaply=False, staged_tile=(1, 4))
