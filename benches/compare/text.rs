//! The next turn of a long chat, beside `tokenizers` on its whole text.

use std::ops::ControlFlow;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use kvatlas_prompt::{Dialect, Model, Request};
use kvatlas_wire::{Members, Route};
use serde_json::json;

use crate::results::{Results, print_head, print_row, quantile};

/// English prose, whose words are shuffled into messages.
const PROSE: &str = include_str!("../../LICENSE");
const CHAT_TOKENS: usize = 30_000;
const CHATS: u64 = 9;

pub fn run(folder: &Path, results: &Results) -> Result<()> {
    let message_words = [50, 250];
    let medians = results.medians(&message_words, |&words| measure(folder, words))?;
    print_head("A chat of 30k tokens", &["tokenizers, µs", "kvatlas, µs", "Ratio"]);
    for (words, figures) in message_words.iter().zip(medians) {
        print_row(
            &format!("messages of {words} words"),
            &figures,
            &format!(" {:.1}× |", figures[0] / figures[1]),
        );
    }
    Ok(())
}

fn measure(folder: &Path, message_words: usize) -> Result<[f64; 2]> {
    let model = Model::load(&folder.to_string_lossy()).map_err(|cause| anyhow!(cause))?;
    let peer =
        tokenizers::Tokenizer::from_file(folder.join("tokenizer.json")).map_err(|error| anyhow!(error))?;
    let (words, mut times): (Vec<_>, [Vec<f64>; 2]) =
        (PROSE.split_whitespace().collect(), Default::default());
    for seed in 0..CHATS {
        let (mut rng, mut messages, mut ids, mut ours) =
            (fastrand::Rng::with_seed(seed), Vec::new(), Vec::new(), 0.0);
        while ids.len() < CHAT_TOKENS {
            for role in ["assistant", "user"] {
                let text: Vec<_> = (0..message_words).map(|_| words[rng.usize(..words.len())]).collect();
                messages.push(json!({"role": role, "content": text.join(" ")}));
            }
            let (body, began) = (json!({"messages": messages}).to_string(), Instant::now());
            ids = Vec::new();
            let members = Members::parse(body.clone()).expect("it is JSON");
            let tokenized = model.tokenize(
                &Request { route: Route::Chat, members, dialect: Dialect::Vllm },
                |piece, _| {
                    ids.extend_from_slice(piece);
                    ControlFlow::Continue(())
                },
            );
            ours = began.elapsed().as_secs_f64();
            tokenized.map_err(|shortfall| anyhow!(shortfall.message))?;
        }
        let (text, began) = (model.decode(&ids, false).context("the ids have no text")?, Instant::now());
        let theirs = peer.encode_fast(text, false).map_err(|error| anyhow!(error))?;
        times[0].push(began.elapsed().as_secs_f64());
        times[1].push(ours);
        ensure!(theirs.get_ids() == ids, "the ids differ");
    }
    Ok(times.map(|times| quantile(times, 0.5) * 1e6))
}
