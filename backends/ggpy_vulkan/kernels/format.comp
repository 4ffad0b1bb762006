// A quantised format, as a struct of arrays with `capacity` blocks in each array.
struct Raw_$name { uint words[$raw_words]; uint group; };

Raw_$name fetch_$name(address arrays, uint capacity, index at, int left) {
    const natural block = natural(at) / (32 * $groups);
    const uint group = uint(natural(at) / 32) % $groups;
    uint raw[$raw_words];
    $reads
    return Raw_$name(raw, group);
}

Group decode(Raw_$name fragment) {
    const uint raw[$raw_words] = fragment.words, group = fragment.group;
    return Group(uint[]($words), vec2($scales), vec2($biases));
}

vec4 values_$name(Group group, uint bytes, bool late) {
    const vec4 scaled = (late ? group.scales.y : group.scales.x) * byte_values(bytes, $zero);
    return $biased ? scaled + (late ? group.biases.y : group.biases.x) : scaled;
}

void unpack(Raw_$name fragment, out vec4 w[8]) {
    const Group group = decode(fragment);
    EACH(j, 8) w[j] = values_$name(group, group.words[j], j >= 4);
}

vec4 read_quad_$name(address arrays, uint capacity, index at) {
    const Group group = decode(fetch_$name(arrays, capacity, at, 32));
    const int quad = int(at & 31) / 4;
    uint bytes = 0;
    EACH(j, 8) if (j == quad) bytes = group.words[j];
    return values_$name(group, bytes, quad >= 4);
}

float read_$name(address arrays, uint capacity, index at) { return read_quad_$name(arrays, capacity, at)[int(at & 3)]; }

#if INTEGER_DOT
float dot_bytes(Raw_$name fragment, Q8Activations x) {
    const Group group = decode(fragment);
    ivec2 sums = ivec2(0);
    // Both sides are signed, which is the form that most devices accelerate.
    const uint top_bits = $levels > 128 ? 0x80808080u : 0;
    EACH(j, 8) sums[j / 4] += dotPacked4x8EXT(int(group.words[j] ^ top_bits), x.words[j]);
    sums += (int(top_bits & 128) - $zero) * x.sums;
    float total = $one_scale ? group.scales.x * (sums.x + sums.y) : dot(group.scales, vec2(sums));
    if ($biased) total += dot(group.biases, vec2(x.sums));
    return total * x.scale;
}
#endif
