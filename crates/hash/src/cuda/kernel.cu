// One thread serialises, hashes and compares one chain. Threads share nothing that is written.
// It is compiled after digests.cuh, and mirrors cpu/message.rs.

enum Algorithm { SHA256, SHA256_CBOR, XXHASH, XXHASH_CBOR, SHA256_CBOR_64, SHA256_INTEGER, SGLANG };

// These three are declared in chains.rs too.
struct Chain {
    Digest parent, name_space;
    u32 algorithm, first_block, blocks, message_bytes;
};

struct Block {
    u64 expected;
    u32 has_expected, first_token, tokens, tail_start, tail_bytes, padding;
};

struct Hashed {
    Digest digest;
    u64 published;
};

// Enough for blocks of 16 tokens. Longer messages go to the chain's part of `scratch`.
constexpr u32 LOCAL_BYTES = 320;

struct Message {
    u8* bytes;
    u32 length;

    __device__ void put(u8 byte) { bytes[length++] = byte; }

    __device__ void put_all(const u8* from, u32 count) {
        for (u32 at = 0; at < count; at++) put(from[at]);
    }

    __device__ void put_little_endian(u64 number, int width) {
        for (int at = 0; at < width; at++) put((u8)(number >> 8 * at));
    }

    __device__ void put_cbor_head(u8 kind, u64 number) {
        const int form = (number >= 24) + (number >> 8 != 0) + (number >> 16 != 0) + (number >> 32 != 0);
        const int width = (1 << form) >> 1;
        put(kind | (u8)(form == 0 ? number : 23 + form));
        put_big_endian(bytes + length, number, width);
        length += width;
    }

    __device__ void put_pickled_token(u32 id) {
        const int width = id >> 31 ? 5 : id >> 16 ? 4 : id >> 8 ? 2 : 1;
        put(width == 1 ? 0x4b : width == 2 ? 0x4d : width == 4 ? 0x4a : 0x8a);
        if (width == 5) put(5);
        put_little_endian(id, width);
    }

    __device__ void put_pickled_long(const Digest& number) {
        int zeros = 0;
        while (zeros < 32 && number.bytes[zeros] == 0) zeros++;
        const int width = 32 - zeros + (zeros < 32 && number.bytes[zeros] >= 0x80);
        put(0x8a);
        put((u8)width);
        for (int at = 0; at < width; at++) put(at < 32 ? number.bytes[31 - at] : 0);
    }
};

__device__ inline bool is_none(const Digest& digest) {
    u8 any = 0;
    for (int at = 0; at < 32; at++) any |= digest.bytes[at];
    return any == 0;
}

__device__ inline u32 digest_bytes(u32 algorithm) {
    return algorithm == XXHASH || algorithm == XXHASH_CBOR ? 16 : algorithm == SHA256_CBOR_64 ? 8 : 32;
}

__device__ inline void serialise(Message& out, u32 algorithm, const Digest& parent, const Block& block,
                                 const u32* ids, const u8* tail) {
    const u32 parent_bytes = digest_bytes(algorithm);
    if (algorithm == SGLANG) {
        if (!is_none(parent)) out.put_all(parent.bytes, parent_bytes);
        for (u32 at = 0; at < block.tokens; at++) out.put_little_endian(ids[at], 4);
        out.put_all(tail, block.tail_bytes);
    } else if (algorithm == SHA256_CBOR || algorithm == XXHASH_CBOR || algorithm == SHA256_CBOR_64) {
        out.put(0x83);
        if (algorithm == SHA256_CBOR_64) {
            out.put_cbor_head(0x00, big_endian(parent.bytes, 8));
        } else {
            out.put_cbor_head(0x40, parent_bytes);
            out.put_all(parent.bytes, parent_bytes);
        }
        out.put_cbor_head(0x80, block.tokens);
        for (u32 at = 0; at < block.tokens; at++) out.put_cbor_head(0x00, ids[at]);
        if (block.tail_bytes == 0) out.put(0xf6);
        out.put_all(tail, block.tail_bytes);
    } else {
        out.put_little_endian(0x950580, 3);
        Message frame_length = out;
        out.length += 8;
        if (algorithm == SHA256_INTEGER) {
            out.put_pickled_long(parent);
        } else {
            out.put('C');
            out.put((u8)parent_bytes);
            out.put_all(parent.bytes, parent_bytes);
            out.put(0x94);
        }
        if (block.tokens > 3) out.put('(');
        for (u32 at = 0; at < block.tokens; at++) out.put_pickled_token(ids[at]);
        out.put(block.tokens > 3 ? 't' : (u8)(0x84 + block.tokens));
        out.put(0x94);
        if (block.tail_bytes == 0) out.put('N');
        out.put_all(tail, block.tail_bytes);
        out.put_little_endian(0x2e9487, 3);
        frame_length.put_little_endian(out.length - 11, 8);
    }
}

__device__ inline u64 publish(const Chain& chain, const Digest& digest, u8* buffer) {
    if (chain.algorithm != SGLANG) return big_endian(digest.bytes + digest_bytes(chain.algorithm) - 8, 8);
    if (is_none(chain.name_space)) return big_endian(digest.bytes, 8);
    Message inside = {buffer, 0};
    inside.put_all(chain.name_space.bytes, 32);
    inside.put_all(digest.bytes, 8);
    return big_endian(sha256(inside.bytes, inside.length).bytes, 8);
}

extern "C" __global__ void hash_chains(u32 count, const Chain* chains, const Block* blocks, const u32* tokens,
                                       const u8* tails, const u8* secret, const u64* scratch_starts, u8* scratch,
                                       Hashed* hashed, u32* agreeing) {
    const u32 number = blockIdx.x * blockDim.x + threadIdx.x;
    if (number >= count) return;
    const Chain chain = chains[number];
    u8 local[LOCAL_BYTES];
    u8* buffer = chain.message_bytes <= LOCAL_BYTES ? local : scratch + scratch_starts[number];
    Digest digest = chain.parent;
    u32 agreed = chain.blocks;
    for (u32 at = 0; at < chain.blocks; at++) {
        const Block block = blocks[chain.first_block + at];
        Message message = {buffer, 0};
        serialise(message, chain.algorithm, digest, block, tokens + block.first_token, tails + block.tail_start);
        const u32 width = digest_bytes(chain.algorithm);
        digest = width == 16 ? xxh3_128(buffer, message.length, secret) : sha256(buffer, message.length);
        for (u32 byte = 0; byte < 32 && width == 8; byte++) digest.bytes[byte] = byte < 8 ? digest.bytes[24 + byte] : 0;
        const u64 published = publish(chain, digest, buffer);
        if (block.has_expected && block.expected != published && at < agreed) agreed = at;
        hashed[chain.first_block + at] = {digest, published};
    }
    agreeing[number] = agreed;
}
