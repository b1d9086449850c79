//! SHA-256 of messages that have room for their padding behind them.

use sha2::block_api::compress256;

pub(super) type State = [u32; 8];

const INITIAL: State =
    [0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19];

#[inline]
fn pad(buffer: &mut [u8], length: usize) -> &[[u8; 64]] {
    let end = (length + 9).next_multiple_of(64);
    buffer[length] = 0x80;
    buffer[length + 1..][..64].fill(0);
    buffer[end - 8..end].copy_from_slice(&(8 * length as u64).to_be_bytes());
    buffer[..end].as_chunks().0
}

#[inline]
fn digest(state: State) -> [u8; 32] {
    bytemuck::cast(state.map(u32::to_be))
}

#[inline]
pub(super) fn one(buffer: &mut [u8], length: usize) -> [u8; 32] {
    let mut state = INITIAL;
    compress256(&mut state, pad(buffer, length));
    digest(state)
}

#[inline]
pub(super) fn two([left, right]: [&mut [u8]; 2], lengths: [usize; 2]) -> [[u8; 32]; 2] {
    let (mut states, blocks) = ([INITIAL; 2], [pad(left, lengths[0]), pad(right, lengths[1])]);
    #[cfg(target_arch = "x86_64")]
    let done = super::sha_ni::compress_two(&mut states, blocks);
    #[cfg(not(target_arch = "x86_64"))]
    let done = 0;
    for (state, blocks) in states.iter_mut().zip(blocks).filter(|(_, blocks)| blocks.len() > done) {
        compress256(state, &blocks[done..]);
    }
    states.map(digest)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use sha2::{Digest, Sha256};

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn one_lane_and_two_agree_with_the_library(messages in [prop::collection::vec(any::<u8>(), 0..300), prop::collection::vec(any::<u8>(), 0..300)]) {
            let expected = messages.each_ref().map(|message| <[u8; 32]>::from(Sha256::digest(message)));
            let lengths = messages.each_ref().map(Vec::len);
            let [mut left, mut right] = messages.map(|message| [message, vec![0xee; 72]].concat());
            prop_assert_eq!(super::two([&mut left, &mut right], lengths), expected);
            prop_assert_eq!(super::one(&mut left, lengths[0]), expected[0]);
        }
    }
}
