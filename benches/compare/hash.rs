//! The engines' block hashes: vLLM's default, for blocks of 16 tokens.

use std::hint::black_box;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kvatlas_hash::{Algorithm, Backend, BackendChoice, Chains, Extras, KeyStyle};
use sha2::{Digest, Sha256};

use crate::results::{Results, print_head, print_row};
use crate::service::Programs;
use crate::workload::{BLOCK_TOKENS, block_hash, tokens_of};

const CHAINS: usize = 64;
const CHAIN_BLOCKS: usize = 256;
const REPEATS: usize = 20;

/// Hashes the chains in a file as vLLM does, and prints the seconds, each message's
/// length and the last digest's published part.
const PYTHON: &str = "
import hashlib, json, pickle, sys, time
chains = json.load(open(sys.argv[1]))
root = hashlib.sha256(pickle.dumps('0', protocol=5)).digest()
began = time.perf_counter()
for tokens in chains:
    parent = root
    for at in range(0, len(tokens), 16):
        parent = hashlib.sha256(pickle.dumps((parent, tuple(tokens[at:at + 16]), None), protocol=5)).digest()
seconds = time.perf_counter() - began
lengths = [len(pickle.dumps((root, tuple(t[at:at + 16]), None), protocol=5)) for t in chains for at in range(0, len(t), 16)]
print(json.dumps([seconds, lengths, int.from_bytes(parent[-8:], 'big')]))
";

fn prompts(chains: usize, blocks: usize) -> Vec<Vec<u32>> {
    let prompt =
        |chain: usize| (0..blocks).map(|block| block_hash((chain as u64) << 32, block)).collect::<Vec<_>>();
    (0..chains).map(|chain| tokens_of(&prompt(chain))).collect()
}

pub fn fill(batch: &mut Chains, prompts: &[Vec<u32>]) {
    let root = Algorithm::Sha256.root("0", None);
    batch.clear();
    for tokens in prompts {
        batch.begin(Algorithm::Sha256, KeyStyle::Bare, root, None);
        assert!(tokens.chunks(BLOCK_TOKENS).all(|block| batch.push(block, Extras::default(), None)));
    }
}

/// In million blocks per second, with the time to lay the batch out. Returns the last hash too.
fn speed(backend: &mut Backend, prompts: &[Vec<u32>]) -> (f64, Option<u64>) {
    let mut batch = Chains::default();
    let mut once = || {
        fill(&mut batch, prompts);
        backend.hash(&mut batch);
    };
    once();
    let began = Instant::now();
    (0..REPEATS).for_each(|_| once());
    let speed = (REPEATS * batch.block_count()) as f64 / began.elapsed().as_secs_f64() / 1e6;
    (speed, batch.hashes(prompts.len() - 1).last().map(|hash| hash.0))
}

pub fn cpu(programs: &Programs, results: &Results) -> Result<()> {
    let (prompts, mut backend) = (prompts(CHAINS, CHAIN_BLOCKS), Backend::new(BackendChoice::Cpu)?);
    let input = std::env::temp_dir().join(format!("kvatlas-bench-{}.json", std::process::id()));
    std::fs::write(&input, serde_json::to_vec(&prompts)?)?;
    let medians = results.medians(&[()], |()| {
        let output = Command::new(&programs.python).args(["-c", PYTHON]).arg(&input).output()?;
        let (seconds, lengths, last): (f64, Vec<usize>, u64) =
            serde_json::from_slice(&output.stdout).context("Python failed")?;
        let (message, began) = ([7; 512], Instant::now());
        for &length in lengths.iter().cycle().take(REPEATS * lengths.len()) {
            black_box(Sha256::digest(black_box(&message[..length])));
        }
        let raw = (REPEATS * lengths.len()) as f64 / began.elapsed().as_secs_f64() / 1e6;
        let ((many, ours), (one, _)) =
            (speed(&mut backend, &prompts), speed(&mut backend, &[prompts.concat()]));
        ensure!(ours == Some(last), "Python's hash is {last}, and ours {ours:?}");
        Ok([lengths.len() as f64 / seconds / 1e6, raw, many, one])
    });
    std::fs::remove_file(input)?;
    let [python, raw, many, one] = medians?[0];
    print_head("Million blocks per second", &["Python", "Raw sha2", "kvatlas", "Over Python", "Of raw sha2"]);
    for (name, ours) in [("64 chains", many), ("one chain", one)] {
        print_row(
            name,
            &[python, raw, ours],
            &format!(" {:.1}× | {:.0}% |", ours / python, 100.0 * ours / raw),
        );
    }
    Ok(())
}

pub fn gpu(results: &Results) -> Result<()> {
    let (mut cpu, mut gpu) = (Backend::new(BackendChoice::Cpu)?, Backend::new(BackendChoice::Gpu)?);
    print_head("Million blocks per second", &["One core", "GPU", "Ratio"]);
    for (chains, blocks) in [(64, 256), (1024, 16), (1024, 256), (16_384, 64), (131_072, 16)] {
        let prompts = prompts(chains, blocks);
        let [on_cpu, on_gpu] = results.medians(&[()], |()| {
            let ((on_cpu, expected), (on_gpu, last)) = (speed(&mut cpu, &prompts), speed(&mut gpu, &prompts));
            ensure!(last == expected && gpu.cpu_blocks == 0, "the GPU failed, or disagrees with the CPU");
            Ok([on_cpu, on_gpu])
        })?[0];
        print_row(
            &format!("{chains} chains of {blocks}"),
            &[on_cpu, on_gpu],
            &format!(" {:.2}× |", on_gpu / on_cpu),
        );
    }
    Ok(())
}
