// The sizes of a flash attention kernel. `FlashShape` in flash.py explains them.
constexpr int SIZE = $size, VALUE_SIZE = $value_size, VALUES = $values, KEYS = $keys, STAGES = $stages;
constexpr int CONSUMERS = $consumers, SHARERS = $sharers, QUERY_ROWS = $query_rows;
constexpr bool VALUES_IN_KEYS = $values_in_keys, Q8 = $q8, WGMMA = $wgmma, PINGPONG = WGMMA && CONSUMERS > 1;
