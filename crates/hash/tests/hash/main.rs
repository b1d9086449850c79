#![allow(clippy::unwrap_used)]

mod gpu;
mod vectors;

use kvatlas_hash::{Algorithm, Chains, Digest, Extra, Extras, KeyStyle};
use strum::VariantArray;

/// Chains of every algorithm, with ids of every width, and expectations that nothing meets.
fn random_batch(seed: u64, chains: usize, most_blocks: usize) -> Chains {
    let (mut rng, mut batch) = (fastrand::Rng::with_seed(seed), Chains::default());
    for _ in 0..chains {
        let algorithm = *rng.choice(Algorithm::VARIANTS).unwrap();
        let (style, salt) =
            (rng.choice([KeyStyle::Bare, KeyStyle::Tagged]).unwrap(), rng.bool().then_some("salt"));
        let mut parent = Digest::default();
        rng.fill(&mut parent.0[..algorithm.digest_bytes()]);
        parent.0[..rng.usize(..12).saturating_sub(4)].fill(0);
        batch.begin(algorithm, style, if rng.bool() { parent } else { algorithm.root("0", salt) }, salt);
        let any_size = rng.usize(1..100);
        let size = rng.choice([1, 3, 4, 16, 16, 16, 16, any_size, any_size, 700]).unwrap();
        for _ in 0..rng.usize(..=most_blocks) {
            let tokens: Vec<_> = (0..size).map(|_| rng.u32(..) >> rng.u32(..32)).collect();
            let (text, offset) = (vec![b'x'; rng.usize(1..300)], Some(rng.i64(..) >> rng.u32(..64)));
            let keys = [Extra::Salt(&text), Extra::Media { id: b"image", offset }];
            let keys = &keys[..rng.usize(..12).saturating_sub(9)];
            let extras = Extras { keys, lookahead: &tokens[..usize::from(rng.usize(..9) == 0)] };
            assert!(batch.push(&tokens, extras, (rng.usize(..20) == 0).then_some(1)));
        }
    }
    batch
}

fn results(batch: &Chains) -> Vec<(usize, Vec<(u64, Digest)>)> {
    (0..batch.chain_count()).map(|chain| (batch.agreeing(chain), batch.hashes(chain).collect())).collect()
}

#[test]
fn a_batch_that_is_reused_does_not_allocate() {
    let (mut batch, tokens) = (Chains::default(), [70_000; 16]);
    let mut fill_and_hash = || {
        batch.clear();
        for &algorithm in Algorithm::VARIANTS {
            batch.begin(algorithm, KeyStyle::Bare, Digest([1; 32]), None);
            assert!((0..100).all(|_| batch.push(
                &tokens,
                Extras { keys: &[Extra::Salt(b"salt")], lookahead: &[] },
                None
            )));
        }
        batch.hash_on_cpu();
    };
    fill_and_hash();
    assert_eq!(allocation_counter::measure(fill_and_hash).count_total, 0);
}

#[test]
fn blocks_that_python_would_split_into_frames_are_refused() {
    let mut batch = Chains::default();
    batch.begin(Algorithm::Sha256, KeyStyle::Bare, Digest::default(), None);
    assert!(!batch.push(&[0; 8193], Extras::default(), None));
    assert!(!batch.push(&[0], Extras { keys: &[Extra::Salt(&[b'x'; 8000])], lookahead: &[] }, None));
    assert!(batch.push(&[u32::MAX; 8192], Extras::default(), Some(0)));
    batch.hash_on_cpu();
    assert_eq!((batch.block_count(), batch.agreeing(0)), (1, 0));
}
