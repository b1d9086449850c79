//! Eight ids at a time, for lists as JSON encoders write them: `1,2` or `1, 2`.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};

/// An id is read as the eight bytes that end with it, so this many before a window are looked at.
const LOOK_BACK: usize = 8;
const WINDOW: usize = 64;

/// Reads ids that are followed by a comma, from just after a comma or the opening bracket. Stops
/// before the first stretch that holds anything else, and returns where that is.
pub(super) fn read_ids(json: &[u8], at: usize, tokens: &mut Vec<u32>, limit: usize) -> usize {
    let is_supported = is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("lzcnt")
        && is_x86_feature_detected!("popcnt");
    #[expect(unsafe_code)]
    // SAFETY: the function is safe code that needs only the features just detected.
    if is_supported { unsafe { read_windows(json, at, tokens, limit) } } else { at }
}

#[target_feature(enable = "avx2,bmi1,lzcnt,popcnt")]
fn read_windows(json: &[u8], mut at: usize, tokens: &mut Vec<u32>, limit: usize) -> usize {
    // Gathered here first, so that the loop need not keep the vector's length up to date.
    let mut ids = [0; 512];
    loop {
        let mut count = 0;
        while let Some(slots) = ids[count..].first_chunk_mut()
            && let Some(bytes) = json.get(at.wrapping_sub(LOOK_BACK)..).and_then(<[u8]>::first_chunk)
            && let Some((read, length)) = read_window(bytes, slots)
        {
            (count, at) = (count + read, at + length);
        }
        tokens.extend_from_slice(&ids[..count]);
        if count + 8 <= ids.len() || tokens.len() > limit {
            return at;
        }
    }
}

/// Returns how many ids it has read, and how many bytes they took.
#[inline]
#[target_feature(enable = "avx2,bmi1,lzcnt,popcnt")]
fn read_window(bytes: &[u8; LOOK_BACK + WINDOW], ids: &mut [u32; 8]) -> Option<(usize, usize)> {
    let [low, high]: [__m256i; 2] = pod_read_unaligned(&bytes[LOOK_BACK..]);
    let bits = |low, high| {
        u64::from(_mm256_movemask_epi8(low) as u32) | u64::from(_mm256_movemask_epi8(high) as u32) << 32
    };
    let splat = |byte: u8| _mm256_set1_epi8(byte as i8);
    let equal = |byte| bits(_mm256_cmpeq_epi8(low, splat(byte)), _mm256_cmpeq_epi8(high, splat(byte)));
    // Shifted so that the digits are the ten lowest signed values.
    let is_digit = |text| _mm256_cmpgt_epi8(splat(0x80 + 10), _mm256_add_epi8(text, splat(0x80 - b'0')));
    let commas = equal(b',');
    let digits = bits(is_digit(low), is_digit(high));

    let mut later_commas = commas;
    let mut words = [0_u64; 8];
    for word in &mut words {
        *word = pod_read_unaligned(&bytes[later_commas.trailing_zeros() as usize..][..LOOK_BACK]);
        later_commas &= later_commas.wrapping_sub(1);
    }
    let ends = commas ^ later_commas;
    let last = ends.checked_ilog2()?;

    let strays = !(digits | commas | equal(b' ') & (commas << 1 | 1));
    let empty = commas & !(digits << 1);
    let leading_zeros = equal(b'0') & !(digits << 1) & digits >> 1;
    let nine_digits = [1, 2, 4, 1].into_iter().fold(digits, |runs, shift| runs & runs >> shift);
    if (strays | empty | leading_zeros | nine_digits) << (63 - last) != 0 {
        return None;
    }

    let halves = |words: [u64; 4]| {
        let values = _mm256_sub_epi8(cast(words), splat(b'0'));
        // Clears each word up to its last separator. In a checked id, only digits follow that.
        let mut before = _mm256_cmpeq_epi8(is_digit(cast(words)), _mm256_setzero_si256());
        before = _mm256_or_si256(before, _mm256_srli_epi64::<8>(before));
        before = _mm256_or_si256(before, _mm256_srli_epi64::<16>(before));
        before = _mm256_or_si256(before, _mm256_srli_epi64::<32>(before));
        let pairs = _mm256_maddubs_epi16(_mm256_andnot_si256(before, values), _mm256_set1_epi16(1 << 8 | 10));
        _mm256_madd_epi16(pairs, _mm256_set1_epi32(1 << 16 | 100))
    };
    // Packing works within each half of a vector, hence this order.
    let [a, b, c, d, e, f, g, h] = words;
    let packed = _mm256_packus_epi32(halves([a, b, e, f]), halves([c, d, g, h]));
    *ids = cast(_mm256_madd_epi16(packed, _mm256_set1_epi32(1 << 16 | 10_000)));
    Some((ends.count_ones() as usize, last as usize + 1))
}
