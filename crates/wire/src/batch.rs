//! What the prompts of a batch begin with.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// A list of prompts, read one at a time so that its length costs no memory.
#[derive(Debug, PartialEq, Eq)]
pub struct Batch<P> {
    /// The start that all have in common. That is all of a single prompt.
    pub common: P,
    pub prompts: usize,
    /// The length of all that follows it in each, in ids or bytes.
    pub rest: usize,
}

pub trait Prompt {
    fn length(&self) -> usize;

    /// Keeps only the start that `other` has too.
    fn keep_common(&mut self, other: &Self);
}

impl Prompt for Vec<u32> {
    fn length(&self) -> usize {
        self.len()
    }

    fn keep_common(&mut self, other: &Self) {
        self.truncate(self.iter().zip(other).take_while(|(a, b)| a == b).count());
    }
}

impl Prompt for String {
    fn length(&self) -> usize {
        self.len()
    }

    fn keep_common(&mut self, other: &Self) {
        let same = self.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
        self.truncate(self.floor_char_boundary(same));
    }
}

/// Whether this JSON is a list of texts or of lists, and not one prompt.
pub fn is_list_of_prompts(json: &str) -> bool {
    json.strip_prefix('[').is_some_and(|items| items.trim_start().starts_with(['[', '"']))
}

impl<'de, P: Prompt + Deserialize<'de>> Deserialize<'de> for Batch<P> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_seq(Folding(PhantomData))
    }
}

struct Folding<P>(PhantomData<P>);

impl<'de, P: Prompt + Deserialize<'de>> Visitor<'de> for Folding<P> {
    type Value = Batch<P>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of prompts")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Batch<P>, A::Error> {
        let mut common: P =
            items.next_element()?.ok_or_else(|| serde::de::Error::invalid_length(0, &self))?;
        let mut prompts = 1;
        let mut total = common.length();
        while let Some(next) = items.next_element::<P>()? {
            common.keep_common(&next);
            prompts += 1;
            total += next.length();
        }
        Ok(Batch { rest: total - prompts * common.length(), common, prompts })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_keeps_what_all_its_prompts_begin_with() {
        let ids: Batch<Vec<u32>> = serde_json::from_str("[[1,2,3,4],[1,2,5],[1,2,3]]").unwrap();
        assert_eq!(ids, Batch { common: vec![1, 2], prompts: 3, rest: 4 });
        let texts: Batch<String> = serde_json::from_str(r#"["a é","a è"]"#).unwrap();
        assert_eq!(texts, Batch { common: "a ".into(), prompts: 2, rest: 4 });
    }
}
