// Flash attention on tensor cores, over an f16 or Q8 cache. A producer warpgroup copies tiles of keys and values to
// ring buffers, and each consumer warpgroup takes 64 queries through them. An item of work is ROWS queries that share
// their keys, one split of those keys, and some of the values' columns. Queries are ordered by token, then by head
// of the GQA group.
constexpr int ROWS = 64 * QUERY_TILES, VALUE_TILES = VALUE_SIZE / VALUES / SHARERS;
constexpr int PAGE = $page_size, WINDOW = $window, SHORT_TOKENS = $short_tokens;
constexpr Takes TAKES = $takes;
constexpr bool PLAIN = !$has_mask && !$has_cap;
const int warp = uniform_warp(), lane = threadIdx.x % 32;
const word kv_heads = (word)heads / (word)group;

struct Item {
    int sequence, kv_head, first_row, split, first_value;
    int first_key, end;
    word first_token, queries;  // of the sequence
};
const auto token_of = [&](const Item& item, word row) -> int { return item.first_token + min(row, item.queries - 1) / (word)group; };
const auto head_of = [&](const Item& item, word row) -> int { return item.kv_head * (word)group + min(row, item.queries - 1) % (word)group; };
const auto seen_by = [&](int sequence, int token) -> int { return clamped(min((index)$length, (index)$position + 1), keys); };
const auto query_of = [&](const Item& item, word row) {
    return q + item.sequence * q_stride0 + head_of(item, row) * q_stride1 + token_of(item, row) * q_stride2;
};
const auto offset_of = [&](int sequence) -> word { return clamped<int>($offset, tokens); };
const auto first_tile_of = [&](int sequence) -> word { return (offset_of(sequence) * (word)group + sequence * (ROWS - 1)) / ROWS; };

// The last queries see the most keys, so they go first. A block that takes several items goes to and fro, which
// evens out the blocks' work.
const auto each_item = [&](auto run) {
    for (word round = 0;; ++round) {
        word number = round * (word)working_blocks + (round % 2 ? (word)working_blocks - 1 - blockIdx.x : blockIdx.x);
        if (number >= (word)items) return;
        const auto digit = [&](word base) -> int { const word own = number % base; return number /= base, own; };
        Item item;
        item.first_value = digit(VALUE_TILES) * VALUES * SHARERS, item.kv_head = digit(kv_heads), item.split = digit(splits);
        word row_tile = (word)row_tiles - 1 - digit(row_tiles);
        item.sequence = number, item.first_token = 0, item.queries = tokens * group;
        if constexpr (TAKES == LONG) item.sequence = sequence_at(row_tile, sequences, first_tile_of), row_tile -= first_tile_of(item.sequence);
        item.first_row = row_tile * ROWS;
        if constexpr (TAKES != ALL) {
            item.first_token = offset_of(item.sequence);
            const int count = offset_of(item.sequence + 1) - item.first_token;
            item.queries = max(count, 0) * (word)group;
            if ((count <= SHORT_TOKENS) != (TAKES == SHORT) || (word)item.first_row >= item.queries) continue;
        }
        int fewest = keys, most = 0;
        for (int token = token_of(item, item.first_row) + lane; token <= token_of(item, item.first_row + ROWS - 1); token += 32) {
            const int seen = seen_by(item.sequence, token);
            fewest = min(fewest, seen), most = max(most, seen);
        }
        const int start = WINDOW ? max(__reduce_min_sync(~0u, fewest) - WINDOW, 0) / 16 * 16 : 0;
        const KeyRange<KEYS, word> range(start, __reduce_max_sync(~0u, most), item.split, splits, PAGE ? fewest_keys : 0);
        item.first_key = range.first, item.end = range.end;
        run(item);
    }
};

KeyBarriers::prepare(128, 4 * CONSUMERS);
if constexpr (!VALUES_IN_KEYS) ValueBarriers::prepare(128, 4 * CONSUMERS);
__syncthreads();
if (!$settled) pdl_wait();
word tile = 0;  // counts on through the block's items

// A value that is not finite shows in its column of every query's sums. Only then is the work done again, with care.
if (warp >= 4 * CONSUMERS) {
    Cores::take_registers<false>();
    const Cache<$k_type> key_cache{k, k_stride0, k_stride1, k_stride2};
    const Cache<$v_type> value_cache{v, v_stride0, v_stride1, v_stride2};
    word key_marks = 0, value_marks = 0;  // of the latest tile of Q8
    const auto decode_keys = [](word number, word marks) { if constexpr (Q8) key_tile(number).decode<$key_block + !Q8>(marks); };
    const auto decode_values = [](word number, word marks) { if constexpr (Q8) value_tile(number, 0).decode<$value_block + !Q8>(marks); };
    for (bool careful = false;; careful = true) {
        each_item([&](const Item& item) {
            const int sequence = item.sequence;
#if $page_size
            const auto page_at = [&](int first) -> int {
                const int column = (word)max(min(first + 16 * (lane % 8), item.end - 1), 0) / PAGE;
                return $page;
            };
            int next_page = page_at(item.first_key);
            const OwnPart own_keys(key_cache, item.kv_head, own_column() / (Q8 ? 4 : 1));
            const OwnPart own_values(value_cache, item.kv_head, (item.first_value + own_column()) / (Q8 ? 4 : 1));
#if $key_block
            const OwnPart own_key_scales(Cache<f16>{$k_scales}, item.kv_head, 0);
            const OwnPart own_value_scales(Cache<f16>{$v_scales}, item.kv_head, item.first_value / $value_block);
#define LOAD_KEYS load<$key_block>(pages, own_keys, own_key_scales, key_marks, item.end - first)
#define LOAD_VALUES load<$value_block>(pages, own_values, own_value_scales, value_marks, item.end - first)
#else
#define LOAD_KEYS load(pages, own_keys, item.end - first)
#define LOAD_VALUES load(pages, own_values, item.end - first)
#endif
#else
            const index slot = clamped<index>($slot, pool - 1);
#define LOAD_KEYS load(key_cache.row(slot, item.kv_head, first), k_stride2, item.end - first)
#define LOAD_VALUES load(value_cache.row(slot, item.kv_head, first) + item.first_value, v_stride2, item.end - first)
#endif
            pdl_wait();
            if (tile > 0) {  // the consumers are still at the previous item
                for (int row = threadIdx.x % 128; row < ROWS; row += 128) prefetch_to_l2<SIZE>(query_of(item, item.first_row + row));
            }
#pragma unroll 1
            for (int first = item.first_key; first < item.end; first += KEYS, ++tile) {
#if $page_size
                const TilePages<PAGE> pages(clamped<int>(next_page, pool - 1), first);
                next_page = page_at(first + KEYS);
#endif
                // A tile of Q8 is decoded while the next one is on its way.
                const bool follows = Q8 && !careful && first > item.first_key;
                const word earlier_key_marks = key_marks, earlier_value_marks = value_marks;
                if (tile >= STAGES) KeyBarriers::wait_empty(tile - STAGES);
                key_tile(tile).LOAD_KEYS;
                if (Q8) cp_async_commit(); else if (!careful) cp_async_arrive(KeyBarriers::full(tile));
                if (follows) cp_async_wait<2 - VALUES_IN_KEYS>(), decode_keys(tile - 1, earlier_key_marks), barrier_arrive(KeyBarriers::full(tile - 1));
                if constexpr (!VALUES_IN_KEYS) {
                    if (tile >= STAGES) ValueBarriers::wait_empty(tile - STAGES);
                    value_tile(tile, 0).LOAD_VALUES;
                    if (Q8) cp_async_commit(); else if (!careful) cp_async_arrive(ValueBarriers::full(tile));
                    if (follows) cp_async_wait<2>(), decode_values(tile - 1, earlier_value_marks), barrier_arrive(ValueBarriers::full(tile - 1));
                }
                if (careful) {
                    cp_async_commit(), cp_async_wait<0>();
                    decode_keys(tile, key_marks);
                    if constexpr (!VALUES_IN_KEYS) decode_values(tile, value_marks);
                    named_barrier(PRODUCERS, 128);
                    move_nan_to_keys(key_tile(tile), value_tile(tile, item.first_value));
                    Cores::publish();
                    barrier_arrive(KeyBarriers::full(tile));
                    if constexpr (!VALUES_IN_KEYS) barrier_arrive(ValueBarriers::full(tile));
                }
            }
            if (Q8 && !careful && item.first_key < item.end) {
                cp_async_wait<0>();
                decode_keys(tile - 1, key_marks), barrier_arrive(KeyBarriers::full(tile - 1));
                if constexpr (!VALUES_IN_KEYS) decode_values(tile - 1, value_marks), barrier_arrive(ValueBarriers::full(tile - 1));
            }
        });
        if constexpr (TAKES != ALL) pdl_wait();  // the block may have had no item
        if (careful || !any_in_block(false)) return;
    }
}

Cores::take_registers<true>();
const int consumer = warp / 4, own_queries = consumer / SHARERS;
const QueryTile query_tile{shared + own_queries * QueryTile::BYTES};
// With PINGPONG the warpgroups take turns to start their matmuls, so that one's softmax runs beside another's.
const auto pass_turn = [&] { if constexpr (PINGPONG) named_barrier_arrive(TURN + (consumer + 1) % CONSUMERS, 256); };
if (consumer == CONSUMERS - 1) pass_turn();
bool met_nan = false;
for (bool careful = false;; careful = true) {
    each_item([&](const Item& item) {
        const int sequence = item.sequence, first_value = item.first_value + consumer % SHARERS * VALUES;
        const int first_row = item.first_row + 64 * own_queries + warp % 4 * 16, rows[] = {first_row + lane / 4, first_row + lane / 4 + 8};
        const int seen[] = {seen_by(sequence, token_of(item, rows[0])), seen_by(sequence, token_of(item, rows[1]))};
        const int seen_by_all = __reduce_min_sync(~0u, min(seen[0], seen[1]));
        const int in_every_window = WINDOW ? __reduce_max_sync(~0u, max(seen[0], seen[1])) - WINDOW : 0;
        const bool has_queries = first_row < item.queries, works = has_queries || !Cores::SKIPS;
        OnlineSoftmax<PLAIN> softmax;
        pdl_wait();
        if constexpr (SHARERS > 1) named_barrier(OWN + own_queries, 128 * SHARERS);
        float factor[2] = {1, 1};
        if (has_queries && item.first_key < item.end) {
#pragma unroll (SIZE > 256 ? 1 : 2)
            for (int half = 0; half < 2; ++half) {
                const int row = lane / 4 + 8 * half;
                const float own = store_query<$query_vec>(query_tile, warp % 4 * 16 + row, query_of(item, first_row + row), $scale * (PLAIN ? LOG2_E : 1));
                if (half) factor[1] = own; else factor[0] = own;
            }
        }
        Cores::publish();
        named_barrier(OWN + own_queries, 128 * SHARERS);

        Scores scores;
        Weights weights;
        Cores::Sums sums = {};
        const auto start_scores = [&](word number) { if (works) Cores::score(scores, query_tile, key_tile(number)); };
        const auto weigh = [&](int first, word number) {
            if constexpr (!VALUES_IN_KEYS) KeyBarriers::leave(number);
            if (!has_queries) return;
            if constexpr (!PLAIN) {
                // Several of the mask's loads are in flight at once. One by one, their latency is most of a tile's time.
                const int own_first = first + column_of(0);
                EACH(half, 2) {
#if $has_mask
                    const auto* const mask = mask_at + sequence * mask_stride0 + head_of(item, rows[half]) * mask_stride1
                                             + token_of(item, rows[half]) * mask_stride2 + own_first * $mask_step;
#endif
                    const int left = seen[half] - own_first;
                    float added[KEYS / 4];
                    EACH(n, KEYS / 4) {
                        const int ahead = n / 2 * 8 + n % 2;
                        const bool sees = ahead < left && (!WINDOW || ahead >= left - WINDOW);
#if $has_mask
                        added[n] = sees ? widen(mask[ahead * $mask_step]) : -INFINITY_F32;
#else
                        added[n] = sees ? 0.0f : -INFINITY_F32;
#endif
                    }
                    EACH(n, KEYS / 4) {
                        float& score = scores[n / 2 * 4 + 2 * half + n % 2];
                        score *= factor[half];
                        score = masked($has_cap ? $cap * tanh_fast(score * (1 / $cap)) : score, added[n]);
                    }
                }
                softmax.advance(scores, {1, 1});
            } else {
                if (first + KEYS > seen_by_all) { EACH(i, KEYS / 2) if (column_of(i) >= seen[half_of(i)] - first) scores[i] = -INFINITY_F32; }
                if (WINDOW && first < in_every_window) { EACH(i, KEYS / 2) if (column_of(i) < seen[half_of(i)] - WINDOW - first) scores[i] = -INFINITY_F32; }
                softmax.advance(scores, factor);
            }
        };
        const auto round_weights = [&] { EACH(i, KEYS / 4) weights[i / 4][i % 4] = half_pair(scores[2 * i], scores[2 * i + 1]); };
        const auto start_sums = [&](word number) {
            if constexpr (!VALUES_IN_KEYS) ValueBarriers::wait_full(number), Cores::publish();
            if (works) Cores::add(sums, weights, value_tile(number, first_value));
        };
        const auto end_sums = [&](word number) { Cores::wait<0>(sums), ValueBarriers::leave(number); };

        // A tile's softmax runs while the tensor cores add up the previous tile's values.
        if (item.first_key < item.end) {
            KeyBarriers::wait_full(tile), Cores::publish();
            start_scores(tile);
            Cores::wait<0>(scores);
            weigh(item.first_key, tile);
            round_weights();
#pragma unroll 1
            for (int first = item.first_key + KEYS; first < item.end; first += KEYS, ++tile) {
                KeyBarriers::wait_full(tile + 1), Cores::publish();
                if constexpr (PINGPONG) named_barrier(TURN + consumer, 256);
                start_scores(tile + 1);
                start_sums(tile);
                pass_turn();
                Cores::wait<1>(scores);
                weigh(first, tile + 1);
                end_sums(tile);
                if (has_queries) softmax.rescale(sums);
                round_weights();
            }
            start_sums(tile);
            end_sums(tile++);
        }

        EACH(half, 2) {
            float top = softmax.natural_top(half), total = reduce<Sum, 4>(softmax.total[half]), share = 1, marks = 0;
            if (rows[half] >= item.queries) continue;
            const int head = head_of(item, rows[half]), token = token_of(item, rows[half]);
            const index row = ((TAKES == ALL ? sequence * tokens : 0) + token) * heads + head;
            if ($has_sinks && item.split == 0) share = add_sink(top, total, $sink);
            float* to = out + row * VALUE_SIZE;
            if (splits > 1) {
                const index partial_row = TAKES == SHORT ? (sequence * SHORT_TOKENS + token - item.first_token) * heads + head : row;
                auto& partial_softmax = PartialSoftmax<VALUE_SIZE>::of(scratch, partial_row, splits)[item.split];
                if (first_value == 0) partial_softmax.copies[lane % 4] = {top, total};
                if (total == 0 && item.first_key == item.end) continue;
                to = partial_softmax.sums;
            } else {
                share = total == 0 ? 0.0f : share / total;
            }
            EACH(n, VALUES / 8) {
                const float pair[] = {sums[4 * n + 2 * half] * share, sums[4 * n + 2 * half + 1] * share};
                write_vector<2>(to + first_value + column_of(4 * n), pair);
                if (half == 0) marks = fmaf(pair[0], 0.0f, fmaf(pair[1], 0.0f, marks));
            }
            met_nan |= marks != 0;
        }
    });
    if (careful || !any_in_block(met_nan)) return;
}
