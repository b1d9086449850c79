//! TensorRT-LLM's block hashes. Events name no adapter, and under cache manager V2 no salt, so only
//! a hash that follows from the rest shows a block to be the base model's.

use sha2::{Digest, Sha256};

use super::json::Id;

/// What a block's children are hashed from.
#[derive(Clone, Copy, Default)]
pub(super) struct Link {
    /// Under `v1_block_key`.
    number: Option<u64>,
    /// Under `v2_sha256`, and under `v2_sha256_64` once the block has been recomputed.
    digest: Option<[u8; 32]>,
}

impl Link {
    pub(super) fn is_cut_short(self) -> bool {
        self.number.is_some() && self.digest.is_some()
    }

    pub(super) fn of(hash: &Id) -> Self {
        match hash {
            Id::Number(number) => Self { number: Some(*number), digest: None },
            Id::Hex(text) => Self { number: None, digest: hex::FromHex::from_hex(text).ok() },
        }
    }
}

/// The block's link, if `hash` is what these tokens give without an adapter. No parent is a prompt's start.
pub(super) fn recompute(hash: &Id, parent: Option<Link>, tokens: &[u32], salt: Option<&str>) -> Option<Link> {
    let told = Link::of(hash);
    let salt = salt.filter(|_| parent.is_none()).map(salt_id);
    let before = parent.map_or(Some(0), |parent| parent.number);
    if told.number.is_some() && told.number == before.map(|before| block_key(before, salt, tokens)) {
        return Some(told);
    }
    // The root and the width of a token have each changed between revisions.
    let parents = match (parent, salt) {
        (Some(parent), _) => [parent.digest, None],
        (None, Some(salt)) => {
            [Some(Sha256::new_with_prefix([2]).chain_update(salt.to_le_bytes()).finalize().into()), None]
        }
        (None, None) => [Some(Sha256::digest([0]).into()), Some(Sha256::digest([]).into())],
    };
    let digests =
        parents.into_iter().flatten().flat_map(|parent| [4, 8].map(|width| chained(parent, tokens, width)));
    let fits = |digest: &[u8; 32]| {
        told.digest == Some(*digest)
            || told.number.is_some_and(|number| digest.starts_with(&number.to_be_bytes()))
    };
    digests.into_iter().find(fits).map(|digest| Link { digest: Some(digest), ..told })
}

fn salt_id(salt: &str) -> u64 {
    Sha256::digest(salt).iter().take(8).rfold(0, |id, &byte| id << 8 | u64::from(byte))
}

fn chained(parent: [u8; 32], tokens: &[u32], width: usize) -> [u8; 32] {
    let bytes = tokens.iter().flat_map(|&token| u64::from(token).to_le_bytes().into_iter().take(width));
    Sha256::digest(parent.into_iter().chain(bytes).collect::<Vec<_>>()).into()
}

fn block_key(parent: u64, salt: Option<u64>, tokens: &[u32]) -> u64 {
    const GOLDEN_RATIO: u32 = 0x9e37_79b9;
    const SPLITMIX: [u64; 2] = [0xbf58_476d_1ce4_e5b9, 0x94d0_49bb_1331_11eb];
    let wide = |value: u64| {
        let value = (value ^ value >> 30).wrapping_mul(SPLITMIX[0]);
        let value = (value ^ value >> 27).wrapping_mul(SPLITMIX[1]);
        (value ^ value >> 31).wrapping_add(GOLDEN_RATIO.into())
    };
    let narrow = |&token: &u32| {
        let value = (0..2).fold(token, |value, _| (value ^ value >> 16).wrapping_mul(0x045d_9f3b));
        u64::from((value ^ value >> 16).wrapping_add(GOLDEN_RATIO))
    };
    let start = tokens.len() as u64 ^ parent.wrapping_mul(SPLITMIX[0]);
    let parts = salt.map(wide).into_iter().chain(tokens.iter().map(narrow));
    parts.fold(start, |hash, part| hash ^ part.wrapping_add(hash << 6).wrapping_add(hash >> 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From TensorRT-LLM's own tests.
    #[test]
    fn block_keys_equal_the_engines() {
        for (salt, first, second) in [
            (None, 924_206_229_973_855, 6_875_034_662_206_558_884),
            (Some(123), 6_280_297_290_684_427_985, 18_177_682_803_760_873_588),
        ] {
            assert_eq!((block_key(0, salt, &[1, 2, 3, 4]), block_key(first, None, &[5, 6])), (first, second));
        }
    }

    /// From Python's `hashlib`.
    #[test]
    fn every_revision_of_the_digests_is_known_whole_and_cut() {
        for [first, second] in [
            [
                "5586755102884791bd95b21d14298539f25cf60a8d30b660c1cd029ab45b7a15",
                "9e524cdc5f95edb84e81c9d9acce89aa71351bd9229d8d6d47d997db9b77f1c7",
            ],
            [
                "e0c450efc393291ca0c4f3f7e452ea715811c97705fa7c550b4431917c771ed2",
                "cac80e803fa6f4ed338b35acd095241917cfc7bd7b57e850fc551c016f6516f5",
            ],
            [
                "5d8bb3bb5aa40477ed171b7100842eb16e616a7f53605a73de43b1c6cac6b89a",
                "a7d080946a97349fa0532a2c1f7ce3b910bd638fc2ee5d7a22d03516ea943f45",
            ],
        ] {
            let cut = |hex: &str| Id::Number(u64::from_str_radix(&hex[..16], 16).unwrap());
            for [first, second] in [[first, second].map(|hex| Id::Hex(hex.into())), [first, second].map(cut)]
            {
                let link = recompute(&first, None, &[1, 2], None).unwrap();
                assert!(recompute(&second, Some(link), &[3, 4], None).is_some());
                assert!(recompute(&second, Some(link), &[3, 5], None).is_none());
                assert!(recompute(&first, None, &[1, 2], Some("salt")).is_none());
            }
        }
    }
}
