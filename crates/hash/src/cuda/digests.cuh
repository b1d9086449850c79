// SHA-256 and XXH3-128 of a message in memory. NVRTC has no standard headers.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

struct Digest {
    u8 bytes[32];
};

__device__ const u32 ROUND_CONSTANTS[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

__device__ inline u64 big_endian(const u8* bytes, int width) {
    u64 number = 0;
    for (int at = 0; at < width; at++) number = number << 8 | bytes[at];
    return number;
}

__device__ inline u64 little_endian(const u8* bytes) {
    u64 number = 0;
    for (int at = 7; at >= 0; at--) number = number << 8 | bytes[at];
    return number;
}

__device__ inline void put_big_endian(u8* bytes, u64 number, int width) {
    for (int at = 0; at < width; at++) bytes[at] = (u8)(number >> 8 * (width - 1 - at));
}

__device__ inline u32 rotate(u32 word, int bits) { return word >> bits | word << (32 - bits); }

// Pads the message in place, which takes up to 72 bytes behind it.
__device__ inline Digest sha256(u8* message, u32 length) {
    const u32 end = (length + 9 + 63) / 64 * 64;
    for (u32 at = length; at < end - 8; at++) message[at] = at == length ? 0x80 : 0;
    put_big_endian(message + end - 8, 8ull * length, 8);
    u32 state[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
    for (u32 start = 0; start < end; start += 64) {
        u32 words[16], v[8];
        for (int at = 0; at < 16; at++) words[at] = (u32)big_endian(message + start + 4 * at, 4);
        for (int at = 0; at < 8; at++) v[at] = state[at];
#pragma unroll
        for (int round = 0; round < 64; round++) {
            if (round >= 16) {
                const u32 far = words[(round + 1) % 16], near = words[(round + 14) % 16];
                words[round % 16] += (rotate(far, 7) ^ rotate(far, 18) ^ far >> 3) + words[(round + 9) % 16] +
                                     (rotate(near, 17) ^ rotate(near, 19) ^ near >> 10);
            }
            const u32 first = v[7] + (rotate(v[4], 6) ^ rotate(v[4], 11) ^ rotate(v[4], 25)) +
                              ((v[4] & v[5]) ^ (~v[4] & v[6])) + ROUND_CONSTANTS[round] + words[round % 16];
            const u32 second = (rotate(v[0], 2) ^ rotate(v[0], 13) ^ rotate(v[0], 22)) +
                               ((v[0] & v[1]) ^ (v[0] & v[2]) ^ (v[1] & v[2]));
            for (int at = 7; at > 0; at--) v[at] = v[at - 1];
            v[4] += first;
            v[0] = first + second;
        }
        for (int at = 0; at < 8; at++) state[at] += v[at];
    }
    Digest digest;
    for (int at = 0; at < 8; at++) put_big_endian(digest.bytes + 4 * at, state[at], 4);
    return digest;
}

constexpr u64 PRIME32_1 = 0x9e3779b1, PRIME32_2 = 0x85ebca77, PRIME32_3 = 0xc2b2ae3d;
constexpr u64 PRIME64_1 = 0x9e3779b185ebca87, PRIME64_2 = 0xc2b2ae3d27d4eb4f, PRIME64_3 = 0x165667b19e3779f9;
constexpr u64 PRIME64_4 = 0x85ebca77c2b2ae63, PRIME64_5 = 0x27d4eb2f165667c5;

struct Halves {
    u64 low, high;
};

__device__ inline u64 avalanche(u64 hash) {
    hash = (hash ^ hash >> 37) * 0x165667919e3779f9;
    return hash ^ hash >> 32;
}

__device__ inline u64 fold(u64 first, u64 second, const u8* secret) {
    const u64 left = first ^ little_endian(secret), right = second ^ little_endian(secret + 8);
    return left * right ^ __umul64hi(left, right);
}

__device__ inline void mix_pair(Halves& sum, const u8* front, const u8* back, const u8* secret) {
    const u64 a = little_endian(front), b = little_endian(front + 8);
    const u64 c = little_endian(back), d = little_endian(back + 8);
    sum.low = (sum.low + fold(a, b, secret)) ^ (c + d);
    sum.high = (sum.high + fold(c, d, secret + 16)) ^ (a + b);
}

__device__ inline Halves xxh3_up_to_240(const u8* message, u32 length, const u8* secret) {
    Halves sum = {length * PRIME64_1, 0};
    if (length <= 128) {
        for (int pair = (int)(length - 1) / 32; pair >= 0; pair--) {
            mix_pair(sum, message + 16 * pair, message + length - 16 * (pair + 1), secret + 32 * pair);
        }
    } else {
        for (u32 at = 0; at + 32 <= length; at += 32) {
            mix_pair(sum, message + at, message + at + 16, secret + (at < 128 ? at : at - 125));
            if (at == 96) sum = {avalanche(sum.low), avalanche(sum.high)};
        }
        mix_pair(sum, message + length - 16, message + length - 32, secret + 103);
    }
    const u64 high = sum.low * PRIME64_1 + sum.high * PRIME64_4 + length * PRIME64_2;
    return {avalanche(sum.low + sum.high), 0 - avalanche(high)};
}

__device__ inline void add_stripe(u64* sums, const u8* stripe, const u8* secret) {
    for (int at = 0; at < 8; at++) {
        const u64 word = little_endian(stripe + 8 * at), keyed = word ^ little_endian(secret + 8 * at);
        sums[at ^ 1] += word;
        sums[at] += (keyed & 0xffffffff) * (keyed >> 32);
    }
}

__device__ inline Halves xxh3_long(const u8* message, u32 length, const u8* secret) {
    u64 sums[8] = {PRIME32_3, PRIME64_1, PRIME64_2, PRIME64_3, PRIME64_4, PRIME32_2, PRIME64_5, PRIME32_1};
    for (u32 stripe = 0; stripe < (length - 1) / 64; stripe++) {
        add_stripe(sums, message + 64 * stripe, secret + 8 * (stripe % 16));
        for (int at = 0; at < 8 && stripe % 16 == 15; at++) {
            sums[at] = (sums[at] ^ sums[at] >> 47 ^ little_endian(secret + 128 + 8 * at)) * PRIME32_1;
        }
    }
    add_stripe(sums, message + length - 64, secret + 121);
    Halves hash = {length * PRIME64_1, ~(length * PRIME64_2)};
    for (int at = 0; at < 8; at += 2) {
        hash.low += fold(sums[at], sums[at + 1], secret + 11 + 8 * at);
        hash.high += fold(sums[at], sums[at + 1], secret + 117 + 8 * at);
    }
    return {avalanche(hash.low), avalanche(hash.high)};
}

// With seed 0, for more than 16 bytes, which a message with a parent in it always has.
__device__ inline Digest xxh3_128(const u8* message, u32 length, const u8* secret) {
    const Halves hash = length <= 240 ? xxh3_up_to_240(message, length, secret) : xxh3_long(message, length, secret);
    Digest digest = {};
    put_big_endian(digest.bytes, hash.high, 8);
    put_big_endian(digest.bytes + 8, hash.low, 8);
    return digest;
}
