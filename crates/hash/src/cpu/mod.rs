//! The CPU back end. A chain is serial, so two are hashed at once to keep the SHA unit busy.

mod message;
mod sha256;
#[cfg(target_arch = "x86_64")]
mod sha_ni;

use std::ops::Range;

use crate::chains::{Chain, Hashed};
use crate::{Algorithm, Chains, Digest};

/// A chain that is being hashed.
struct Lane {
    chain: usize,
    algorithm: Algorithm,
    parent: Digest,
    blocks: Range<usize>,
}

impl Chains {
    pub fn hash_on_cpu(&mut self) {
        self.make_room_for_results();
        let longest = self.longest_message();
        let Self { chains, blocks, tokens, tails, hashed, agreeing, messages: [left, right], .. } = self;
        left.resize(longest.max(left.len()), 0);
        right.resize(left.len(), 0);
        let write = |lane: &Lane, buffer: &mut [u8]| {
            message::write(
                buffer,
                lane.algorithm,
                &lane.parent,
                blocks[lane.blocks.start].parts(tokens, tails),
            )
        };
        let mut record = |lane: &mut Lane, digest: Digest| {
            let (chain, block) = (&chains[lane.chain], lane.blocks.start);
            let published = lane.algorithm.published(&digest, &chain.namespace);
            if blocks[block].contradicts(published) {
                agreeing[lane.chain] = agreeing[lane.chain].min((block - chain.blocks().start) as u32);
            }
            (hashed[block], lane.parent, lane.blocks.start) =
                (Hashed { digest, published }, digest, block + 1);
        };
        let lane = |(at, chain): (usize, &Chain)| Lane {
            chain: at,
            algorithm: chain.algorithm(),
            parent: chain.parent,
            blocks: chain.blocks(),
        };
        let mut waiting = None::<Lane>;
        for mut new in chains.iter().enumerate().map(lane) {
            while new.algorithm.is_xxhash() && !new.blocks.is_empty() {
                let length = write(&new, left);
                let digest = new.algorithm.digest(&left[..length]);
                record(&mut new, digest);
            }
            while let Some(old) =
                waiting.as_mut().filter(|old| !old.blocks.is_empty() && !new.blocks.is_empty())
            {
                let lengths = [write(old, left), write(&new, right)];
                let [first, second] = sha256::two([left, right], lengths);
                record(old, old.algorithm.cut(first));
                let digest = new.algorithm.cut(second);
                record(&mut new, digest);
            }
            if !new.blocks.is_empty() {
                waiting = Some(new);
            }
        }
        while let Some(last) = waiting.as_mut().filter(|last| !last.blocks.is_empty()) {
            let length = write(last, left);
            record(last, last.algorithm.cut(sha256::one(left, length)));
        }
    }
}
