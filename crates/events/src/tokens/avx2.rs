//! Sixteen ids at a time, in the four unsigned forms that engines write.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};

const WINDOW: usize = 64;
/// An id is read as the eight bytes that begin with it.
const LOOK_AHEAD: usize = 8;
const IDS: usize = 16;

/// Appends up to `most` ids. It stops some way before any other form, and before the end of the input.
#[inline]
pub(super) fn read_ids(input: &mut &[u8], most: usize, ids: &mut Vec<u32>) {
    if is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("popcnt")
    {
        #[expect(unsafe_code)]
        // SAFETY: the function is safe code that needs only the features just detected.
        unsafe {
            read_windows(input, most, ids)
        }
    }
}

#[target_feature(enable = "avx2,bmi1,popcnt")]
fn read_windows(input: &mut &[u8], mut most: usize, ids: &mut Vec<u32>) {
    let mut rest = *input;
    while most > 0
        && let Some(bytes) = rest.first_chunk::<{ WINDOW + LOOK_AHEAD }>()
    {
        let (starts, others) = find_starts(pod_read_unaligned(&bytes[..WINDOW]));
        let (mut later, mut places, mut words) = (starts, [0; IDS + 1], [0_u64; IDS]);
        for (place, word) in places.iter_mut().zip(&mut words) {
            *place = later.trailing_zeros();
            *word = pod_read_unaligned(&bytes[*place as usize..][..LOOK_AHEAD]);
            later &= later.wrapping_sub(1);
        }
        places[IDS] = later.trailing_zeros();
        // The last one may end beyond the window.
        let count = most.min(IDS).min(starts.count_ones() as usize - 1);
        if others.trailing_zeros() < places[count] {
            break;
        }
        let halves: [[u64; 8]; 2] = cast(words);
        let known = ids.len() + count;
        ids.extend_from_slice(&cast::<_, [u32; IDS]>([values(halves[0]), values(halves[1])]));
        ids.truncate(known);
        (rest, most) = (&rest[places[count] as usize..], most - count);
    }
    *input = rest;
}

/// A bit for each byte at which a value starts, and for each of those that is not an id in one of the four forms.
#[inline]
#[target_feature(enable = "avx2")]
fn find_starts([low, high]: [__m256i; 2]) -> (u64, u64) {
    let bits = |low, high| {
        u64::from(_mm256_movemask_epi8(low) as u32) | u64::from(_mm256_movemask_epi8(high) as u32) << 32
    };
    let equal = |byte: u8| {
        let marker = _mm256_set1_epi8(byte as i8);
        bits(_mm256_cmpeq_epi8(low, marker), _mm256_cmpeq_epi8(high, marker))
    };
    // The markers that at least so many bytes follow.
    let four = equal(0xce);
    let two = four | equal(0xcd);
    let one = two | equal(0xcc);
    // A byte of a number may look like a marker. Each round corrects at least the first wrong bit, and few are wrong.
    let round = |starts: u64| {
        !((starts & one) << 1 | (starts & two) << 2 | (starts & four) << 3 | (starts & four) << 4)
    };
    let mut starts = round(round(round(u64::MAX)));
    while round(starts) != starts {
        starts = round(starts);
    }
    (starts, starts & bits(low, high) & !one)
}

/// Of the ids that begin these words.
#[inline]
#[target_feature(enable = "avx2")]
fn values([a, b, c, d, e, f, g, h]: [u64; 8]) -> __m256i {
    // Of two words: the four bytes after each marker as a big-endian number, and then each marker.
    let pick = cast([[4_i8, 3, 2, 1, 12, 11, 10, 9, 0, -1, -1, -1, 8, -1, -1, -1]; 2]);
    // Unpacking works within each half of a vector, hence this order.
    let (first, second) =
        (_mm256_shuffle_epi8(cast([a, b, e, f]), pick), _mm256_shuffle_epi8(cast([c, d, g, h]), pick));
    let (numbers, markers) = (_mm256_unpacklo_epi64(first, second), _mm256_unpackhi_epi64(first, second));
    let bits = _mm256_sllv_epi32(_mm256_set1_epi32(8), _mm256_sub_epi32(markers, _mm256_set1_epi32(0xcc)));
    let numbers = _mm256_srlv_epi32(numbers, _mm256_sub_epi32(_mm256_set1_epi32(32), bits));
    _mm256_blendv_epi8(markers, numbers, _mm256_cmpgt_epi32(markers, _mm256_set1_epi32(0x7f)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::RngSeed;

    use super::super::read_compact;
    use super::*;

    /// Many of their bytes look like markers.
    fn lists() -> impl Strategy<Value = Vec<u8>> {
        let byte = || prop_oneof![any::<u8>(), select(&[0xcc_u8, 0xcd, 0xce][..])];
        let id = (0..4_usize, prop::array::uniform4(byte())).prop_map(|(form, bytes)| match form {
            0 => vec![bytes[0] & 0x7f],
            _ => [&[0xcb + form as u8][..], &bytes[..1 << (form - 1)]].concat(),
        });
        let changes = prop::collection::vec((any::<Index>(), byte()), 0..2);
        (prop::collection::vec(id, 1..200), changes).prop_map(|(ids, changes)| {
            let mut list = ids.concat();
            changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut list) = byte);
            list
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn the_vector_path_agrees_with_the_portable_one(list in lists(), most in 0..220_usize) {
            let (mut wide, mut portable) = ((&list[..], Vec::new()), (&list[..], Vec::new()));
            read_ids(&mut wide.0, most, &mut wide.1);
            prop_assert!(wide.1.len() <= most);
            read_compact(&mut portable.0, wide.1.len(), &mut portable.1);
            prop_assert_eq!(wide, portable);
        }
    }

    #[test]
    fn the_vector_path_takes_what_engines_write_where_the_processor_can() {
        let (list, mut ids) = (b"\xce\0\x01\xcd\xce\x05\xcd\xcc\xcc\xcc\xcc".repeat(500), Vec::new());
        read_ids(&mut &list[..], usize::MAX, &mut ids);
        assert_eq!(ids.len() > 1960, is_x86_feature_detected!("avx2"));
    }
}
