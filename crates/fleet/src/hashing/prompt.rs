//! A prompt's hashes as engines would make them.

use kvatlas_events::EngineHash;
use kvatlas_hash::{Algorithm, Chains, Extra, Extras, KeyStyle};
use kvatlas_index::{MediaForm, Prompt};

use super::Scheme;

/// All that decides them, besides the prompt: a scheme with its unit, the forms of keys and media, and the lookahead.
type Recipe = (Scheme, (KeyStyle, MediaForm), usize);

/// Computes each set once, however many streams ask for it.
pub(crate) struct PromptHashes<'a> {
    prompt: Prompt<'a>,
    made: Vec<(Recipe, Vec<EngineHash>)>,
    chains: Chains,
}

impl<'a> PromptHashes<'a> {
    pub(crate) fn new(prompt: Prompt<'a>) -> Self {
        Self { prompt, made: Vec::new(), chains: Chains::default() }
    }

    /// One for each unit of the prompt.
    pub(crate) fn get(&mut self, recipe: Recipe) -> &[EngineHash] {
        let at = self.made.iter().position(|(known, _)| *known == recipe).unwrap_or(self.made.len());
        if at == self.made.len() {
            let hashes = self.compute(&recipe);
            self.made.push((recipe, hashes));
        }
        &self.made[at].1
    }

    fn compute(&mut self, &(ref scheme, (style, form), lookahead): &Recipe) -> Vec<EngineHash> {
        let Prompt { tokens, adapter, salt, media } = self.prompt;
        let Some(unit) = scheme.unit else { return Vec::new() };
        let adapter = adapter.map(|name| scheme.adapter_key(name));
        self.chains.clear();
        self.chains.begin(scheme.algorithm, style, scheme.algorithm.root(&scheme.seed, salt), salt);
        let mut later_media = media.iter().peekable();
        let mut current_media = Vec::new();
        let mut keys = Vec::new();
        for start in (0..tokens.len().saturating_sub(lookahead) / unit).map(|link| link * unit) {
            current_media
                .extend(std::iter::from_fn(|| later_media.next_if(|it| (it.offset as usize) < start + unit)));
            current_media.retain(|item| item.offset as usize + item.length as usize > start);
            keys.clear();
            keys.extend(adapter);
            keys.extend(current_media.iter().map(|item| Extra::Media {
                id: item.id.as_bytes(),
                offset: (form == MediaForm::Placed).then(|| i64::from(item.offset) - start as i64),
            }));
            keys.extend(salt.filter(|_| start == 0).map(|salt| Extra::Salt(salt.as_bytes())));
            // SGLang mixes adapters and media in by rules that events do not reveal.
            if scheme.algorithm == Algorithm::Sglang && (adapter.is_some() || !current_media.is_empty()) {
                break;
            }
            let (block, after) = tokens[start..].split_at(unit);
            if !self.chains.push(block, Extras { keys: &keys, lookahead: &after[..lookahead] }, None) {
                break;
            }
        }
        self.chains.hash_on_cpu();
        self.chains.hashes(0).map(|(hash, _)| EngineHash(hash)).collect()
    }
}
