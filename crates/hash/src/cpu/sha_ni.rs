//! SHA-256's compression for two messages at once. Each round waits for the last, and the other
//! message's rounds fill that wait.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::sha256::State;

const ROUND_CONSTANTS: [u32; 64] = [
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
];

/// Returns how many blocks of each it has taken: all that both have, or none without the instructions.
#[inline]
pub(super) fn compress_two(states: &mut [State; 2], blocks: [&[[u8; 64]]; 2]) -> usize {
    if !(is_x86_feature_detected!("sha") && is_x86_feature_detected!("sse4.1")) {
        return 0;
    }
    #[expect(unsafe_code)]
    // SAFETY: the function is safe code that needs only the features just detected.
    unsafe {
        compress(states, blocks)
    };
    blocks[0].len().min(blocks[1].len())
}

#[target_feature(enable = "sha,sse4.1")]
fn compress(states: &mut [State; 2], [left, right]: [&[[u8; 64]]; 2]) {
    let constants: [__m128i; 16] = cast(ROUND_CONSTANTS);
    let to_big_endian: __m128i = cast::<[u8; 16], _>([3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8, 15, 14, 13, 12]);
    // The order in which the instructions want the words.
    let mut lanes: [[__m128i; 2]; 2] = cast(states.map(|[a, b, c, d, e, f, g, h]| [f, e, b, a, h, g, d, c]));
    for (left, right) in left.iter().zip(right) {
        let before = lanes;
        let mut schedules: [[__m128i; 4]; 2] = cast([*left, *right]);
        for words in schedules.as_flattened_mut() {
            *words = _mm_shuffle_epi8(*words, to_big_endian);
        }
        // Written out, so that every index is a constant and the words stay in registers.
        macro_rules! four_rounds {
            ($($step:literal)*) => {$(
                for ([abef, cdgh], words) in lanes.iter_mut().zip(&mut schedules) {
                    if $step >= 4 {
                        let (oldest, older) = (words[$step % 4], words[($step + 1) % 4]);
                        let (newer, newest) = (words[($step + 2) % 4], words[($step + 3) % 4]);
                        let sum = _mm_add_epi32(_mm_sha256msg1_epu32(oldest, older), _mm_alignr_epi8::<4>(newest, newer));
                        words[$step % 4] = _mm_sha256msg2_epu32(sum, newest);
                    }
                    let input = _mm_add_epi32(words[$step % 4], constants[$step]);
                    *cdgh = _mm_sha256rnds2_epu32(*cdgh, *abef, input);
                    *abef = _mm_sha256rnds2_epu32(*abef, *cdgh, _mm_shuffle_epi32::<0x0e>(input));
                }
            )*};
        }
        four_rounds!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        for (now, before) in lanes.as_flattened_mut().iter_mut().zip(before.as_flattened()) {
            *now = _mm_add_epi32(*now, *before);
        }
    }
    *states = cast::<_, [State; 2]>(lanes).map(|[f, e, b, a, h, g, d, c]| [a, b, c, d, e, f, g, h]);
}
