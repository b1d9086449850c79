//! A request's outermost fields, with their values left as the client wrote them.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

const MAX_MEMBERS: usize = 1024;
/// A parsed value takes many times the memory of its JSON.
const MAX_SMALL_BYTES: usize = 1 << 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    Completions,
    Chat,
}

impl Operation {
    pub const ALL: [Self; 2] = [Self::Chat, Self::Completions];

    pub fn path(self) -> &'static str {
        match self {
            Self::Completions => "/v1/completions",
            Self::Chat => "/v1/chat/completions",
        }
    }
}

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

pub struct Members<'a>(Vec<(Name<'a>, &'a RawValue)>);

impl<'a> Members<'a> {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| &*name.0)
    }

    /// Each name with its JSON, repeated ones too.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &'a str)> {
        self.0.iter().map(|(name, value)| (&*name.0, value.get()))
    }

    /// The last of that name, as in Python. Null counts as absent.
    pub fn raw(&self, name: &str) -> Option<&'a str> {
        let (_, value) = self.0.iter().rfind(|(other, _)| other.0 == name)?;
        Some(value.get()).filter(|&json| json != "null")
    }

    /// `None` also if it has another type.
    pub fn get<T: Deserialize<'a>>(&self, name: &str) -> Option<T> {
        serde_json::from_str(self.raw(name)?).ok()
    }

    /// Null if it is absent, and true if it is too long to be a setting.
    pub fn small(&self, name: &str) -> Value {
        let parse =
            |json: &str| if json.len() > MAX_SMALL_BYTES { None } else { serde_json::from_str(json).ok() };
        self.raw(name).map_or(Value::Null, |json| parse(json).unwrap_or(true.into()))
    }

    /// Every other value keeps its place and its bytes.
    pub fn rewrite(&self, is_dropped: impl Fn(&str) -> bool, set: &[(&str, Value)]) -> Vec<u8> {
        let is_kept = |name: &str| !is_dropped(name) && set.iter().all(|(other, _)| *other != name);
        let kept = self.entries().filter(|(name, _)| is_kept(name)).map(|(name, json)| (name, json.into()));
        object(kept.chain(set.iter().map(|(name, value)| (*name, value.to_string().into())))).into_bytes()
    }
}

/// From names, and values that are JSON already.
pub fn object<'a>(entries: impl Iterator<Item = (&'a str, Cow<'a, str>)>) -> String {
    let mut json = String::from("{");
    for (name, value) in entries {
        json += &format!("{}{}:", if json.len() > 1 { "," } else { "" }, Value::from(name));
        json += &value;
    }
    json + "}"
}

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            if self.0.len() == MAX_MEMBERS {
                return Err(de::Error::custom(format!("the body has more than {MAX_MEMBERS} fields")));
            }
            self.0.push(member);
        }
        Ok(self)
    }
}
