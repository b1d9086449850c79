//! New text, and the next turn of a long chat, beside `tokenizers` on the whole text.

use std::hint::black_box;
use std::ops::ControlFlow;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use kvatlas_prompt::{Content, Dialect, Model, Request};
use kvatlas_wire::{Members, Route};
use serde_json::{Value, json};

use crate::results::{Results, print_head, print_row, quantile};

/// English prose, whose words are shuffled into messages.
const PROSE: &str = include_str!("../../LICENSE");
const CHAT_TOKENS: usize = 30_000;
const CHATS: u64 = 9;
const TEXT_BYTES: usize = 100_000;

pub fn run(folders: &Path, results: &Results) -> Result<()> {
    let print = |name: &str, figures: [f64; 2]| {
        print_row(name, &figures, &format!(" {:.1}× |", figures[0] / figures[1]))
    };
    let (vocabularies, texts) = (["qwen", "llama3"], own_sources()?);
    let medians = results
        .medians(&vocabularies, |name| measure_new(&folders.join(format!("{name}-vocabulary")), &texts))?;
    print_head("100 kB of new text", &["tokenizers, µs", "kvatlas, µs", "Ratio"]);
    vocabularies.into_iter().zip(medians).for_each(|(name, figures)| print(name, figures));

    let message_words = [50, 250];
    let medians = results.medians(&message_words, |&words| measure_turn(&folders.join("smollm2"), words))?;
    print_head("A chat of 30k tokens", &["tokenizers, µs", "kvatlas, µs", "Ratio"]);
    for (words, figures) in message_words.iter().zip(medians) {
        print(&format!("messages of {words} words"), figures);
    }
    Ok(())
}

/// The project's code and docs, which are what a coding agent sends.
pub fn own_sources() -> Result<Vec<String>> {
    let listing = Command::new("git").args(["ls-files", "../*.rs", "../*.md", "../*.py"]).output()?;
    let files = str::from_utf8(&listing.stdout)?.lines().map(std::fs::read_to_string);
    let all: String = files.collect::<Result<_, _>>()?;
    let texts =
        all.as_bytes().chunks_exact(TEXT_BYTES).map(|text| String::from_utf8_lossy(text).into_owned());
    Some(texts.collect::<Vec<_>>()).filter(|it| !it.is_empty()).context("git lists no sources")
}

/// The same tokenizer in both libraries, which have seen no text yet.
struct Pair {
    ours: Model,
    peer: tokenizers::Tokenizer,
    /// The peer's and ours, in seconds.
    times: [Vec<f64>; 2],
}

impl Pair {
    /// On another thread, as in the service, since loading leaves a heap in pieces that would slow both.
    fn load(folder: &Path) -> Result<Self> {
        std::thread::scope(|scope| scope.spawn(|| Self::read(folder)).join())
            .map_err(|_| anyhow!("loading failed"))?
    }

    fn read(folder: &Path) -> Result<Self> {
        Ok(Self {
            ours: Model::load(&folder.to_string_lossy()).map_err(|cause| anyhow!(cause))?,
            peer: tokenizers::Tokenizer::from_file(folder.join("tokenizer.json"))
                .map_err(|error| anyhow!(error))?,
            times: Default::default(),
        })
    }

    /// All that the proxy does with a request's text. Returns its ids and the seconds.
    fn tokenize(&self, route: Route, body: &Value) -> Result<(Vec<u32>, f64)> {
        let (body, mut ids, began) = (body.to_string(), Vec::new(), Instant::now());
        let request = Request { route, members: Members::parse(body)?, dialect: Dialect::Vllm };
        black_box(Content::of(&request));
        let tokenized = self.ours.tokenize(&request, |piece| {
            ids.extend_from_slice(piece);
            ControlFlow::Continue(())
        });
        tokenized.map_err(|shortfall| anyhow!(shortfall.message))?;
        Ok((ids, began.elapsed().as_secs_f64()))
    }

    fn compare(&mut self, text: &str, (ids, seconds): (Vec<u32>, f64)) -> Result<()> {
        let began = Instant::now();
        let theirs = self.peer.encode_fast(text, false).map_err(|error| anyhow!(error))?;
        self.times[0].push(began.elapsed().as_secs_f64());
        self.times[1].push(seconds);
        ensure!(theirs.get_ids() == ids, "the ids differ");
        Ok(())
    }

    fn medians(self) -> [f64; 2] {
        self.times.map(|times| quantile(times, 0.5) * 1e6)
    }
}

fn measure_new(folder: &Path, texts: &[String]) -> Result<[f64; 2]> {
    let mut pair = Pair::load(folder)?;
    for text in texts {
        pair.compare(text, pair.tokenize(Route::Completions, &json!({"prompt": text}))?)?;
    }
    Ok(pair.medians())
}

fn measure_turn(folder: &Path, message_words: usize) -> Result<[f64; 2]> {
    let (mut pair, words) = (Pair::load(folder)?, Vec::from_iter(PROSE.split_whitespace()));
    for seed in 0..CHATS {
        let (mut rng, mut messages, mut last) =
            (fastrand::Rng::with_seed(seed), Vec::new(), (Vec::new(), 0.0));
        while last.0.len() < CHAT_TOKENS {
            for role in ["assistant", "user"] {
                let text: Vec<_> = (0..message_words).map(|_| words[rng.usize(..words.len())]).collect();
                messages.push(json!({"role": role, "content": text.join(" ")}));
            }
            last = pair.tokenize(Route::Chat, &json!({"messages": messages}))?;
        }
        pair.compare(&pair.ours.decode(&last.0, false).context("the ids have no text")?, last)?;
    }
    Ok(pair.medians())
}
