//! A prompt's marks: hashes of its prefixes, at lengths that lie up to an eighth apart.

use bytemuck::cast_slice;
use kvatlas_fleet::{Prompt, Scores};
use smallvec::SmallVec;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64_with_seed};

use crate::affinity::Lookup;
use crate::{Demand, Router};

const LEAST_STEP_TOKENS: usize = 128;
const LEAST_STEP_BYTES: usize = 512;
/// More than the longest prompt has.
pub(crate) const MAX_MARKS: usize = 256;

fn next_length(length: usize, least_step: usize) -> usize {
    length + least_step.max((length + 1).next_power_of_two() / 16)
}

/// The marks of a request's content, which need no tokenizer. It keeps none of the text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint {
    /// Their lengths are in bytes.
    marks: Vec<(usize, u64)>,
    pub bytes: usize,
}

impl Fingerprint {
    /// Every later turn of the same conversation has it too.
    pub fn last_mark(&self) -> Option<u64> {
        self.marks.last().map(|&(_, hash)| hash)
    }

    pub fn has_mark(&self, mark: u64) -> bool {
        self.marks.iter().any(|&(_, hash)| hash == mark)
    }
}

#[derive(Default)]
pub struct Fingerprinter {
    hasher: Xxh3Default,
    print: Fingerprint,
}

impl Fingerprinter {
    pub fn add(&mut self, mut content: &[u8]) {
        let Fingerprint { marks, bytes } = &mut self.print;
        while let end = next_length(marks.last().map_or(0, |it| it.0), LEAST_STEP_BYTES)
            && let Some((step, rest)) = content.split_at_checked(end - *bytes)
        {
            self.hasher.update(step);
            marks.push((end, self.hasher.digest()));
            (*bytes, content) = (end, rest);
        }
        self.hasher.update(content);
        *bytes += content.len();
    }

    /// For content whose size says nothing of its tokens, such as an image.
    pub fn add_without_length(&mut self, content: &[u8]) {
        self.hasher.update(content);
    }

    pub fn finish(self) -> Fingerprint {
        self.print
    }
}

/// Lengths in tokens, and a hash of the prefix of each.
pub(crate) struct Marks(SmallVec<[(u32, u64); 64]>);

fn hash_scope(model: &str, prompt: &Prompt, secret: u64) -> u64 {
    let names = [Some(model), prompt.adapter, prompt.salt].map(Option::unwrap_or_default);
    names.iter().fold(secret, |hash, name| xxh3_64_with_seed(name.as_bytes(), hash))
}

impl Marks {
    fn of(model: &str, prompt: &Prompt, secret: u64) -> Self {
        let mut hash = hash_scope(model, prompt, secret);
        let mut marks = SmallVec::new();
        let mut start = 0;
        let mut media = prompt.media.iter().peekable();
        while let end = next_length(start, LEAST_STEP_TOKENS)
            && end < prompt.tokens.len()
        {
            while let Some(item) = media.next_if(|item| (item.offset as usize) < end) {
                hash = xxh3_64_with_seed(item.id.as_bytes(), hash);
            }
            hash = xxh3_64_with_seed(cast_slice(&prompt.tokens[start..end]), hash);
            marks.push((end as u32, hash));
            start = end;
        }
        Self(marks)
    }

    /// The prompt's `tokens` are taken to be spread evenly over its content.
    fn of_content(
        model: &str,
        prompt: &Prompt,
        (content, tokens): (&Fingerprint, usize),
        secret: u64,
    ) -> Self {
        let scope = hash_scope(model, prompt, secret);
        let mark = |&(bytes, hash): &(usize, u64)| {
            let length = bytes as u64 * tokens.saturating_sub(1) as u64 / content.bytes as u64;
            (length as u32, xxh3_64_with_seed(&hash.to_le_bytes(), scope))
        };
        Self(content.marks.iter().map(mark).collect())
    }

    /// A peer's.
    pub(crate) fn heard(marks: &[(u32, u64)]) -> Self {
        Self(marks.iter().take(MAX_MARKS).copied().collect())
    }

    pub(crate) fn all(&self) -> &[(u32, u64)] {
        &self.0
    }

    pub(crate) fn beyond(&self, held: usize) -> &[(u32, u64)] {
        &self.0[self.0.partition_point(|&(length, _)| length as usize <= held)..]
    }
}

pub(crate) struct RequestMarks {
    of_ids: Marks,
    of_content: Option<Marks>,
}

impl Router {
    pub(crate) fn marks_of(&self, scores: &Scores, demand: Demand) -> RequestMarks {
        let Scores { model, ref prompt, .. } = *scores;
        let tokens = demand.prompt_tokens(scores);
        RequestMarks {
            of_ids: Marks::of(model, prompt, self.secret),
            of_content: demand.content.map(|it| Marks::of_content(model, prompt, (it, tokens), self.secret)),
        }
    }
}

impl RequestMarks {
    /// And for predictions. Those of the ids have exact lengths, if they cover the prompt.
    pub(crate) fn for_sessions(&self, demand: Demand) -> &Marks {
        self.of_content.as_ref().filter(|_| demand.unscored_tokens > 0).unwrap_or(&self.of_ids)
    }

    pub(crate) fn for_affinity(&self, scores: &Scores, demand: Demand) -> Lookup<'_> {
        Lookup {
            marks: self.of_content.as_ref().unwrap_or(&self.of_ids),
            prompt_tokens: demand.prompt_tokens(scores) as u32,
            is_for_all: self.of_content.is_some() && (demand.unscored_tokens > 0 || demand.doubts_ids),
        }
    }
}
