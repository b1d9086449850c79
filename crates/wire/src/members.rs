//! A request's outermost fields, with their values left as the client wrote them.

use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use bytestring::ByteString;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Error, Value};

use crate::token_json;

const MAX_MEMBERS: usize = 1024;
/// A parsed value takes many times the memory of its JSON.
const MAX_SMALL_BYTES: usize = 1 << 17;

/// A clone shares the values' bytes.
#[derive(Clone, Default)]
pub struct Members {
    entries: Vec<(String, ByteString)>,
    /// The client's own bytes, while no field has changed.
    original: Option<Bytes>,
}

impl Members {
    pub fn parse(json: impl Into<Bytes>) -> Result<Self, Error> {
        let json = ByteString::try_from(json.into()).map_err(de::Error::custom)?;
        let mut parser = serde_json::Deserializer::from_str(&json);
        let entries = parser.deserialize_map(Entries(&json))?;
        parser.end()?;
        Ok(Self { entries, original: Some(json.into_bytes()) })
    }

    /// A body that cannot be read. It has no fields, and is passed on as it is.
    pub fn opaque(body: Bytes) -> Self {
        Self { entries: Vec::new(), original: Some(body) }
    }

    /// Also reads the field `name` into `ids`, if it is a plain array of ids.
    pub fn parse_with_ids(json: Bytes, name: &str, ids: &mut Vec<u32>) -> Result<Self, Error> {
        let extracted = token_json::extract(&json, name, ids);
        let quick = |(rest, array): (Vec<u8>, Range<usize>)| {
            // Keeping a long rest would double the body's memory.
            let mut this = Self::parse(Some(rest).filter(|rest| rest.len() <= MAX_SMALL_BYTES)?).ok()?;
            let mut named = this.entries.iter_mut().filter(|(other, _)| other == name);
            named.next().filter(|_| named.next().is_none())?.1 = json.slice(array).try_into().ok()?;
            Some(Self { original: Some(json.clone()), ..this })
        };
        let start = extracted.as_ref().map(|(_, array)| json[array.start..].as_ptr());
        let parsed = extracted.and_then(quick).map_or_else(|| Self::parse(json.clone()), Ok);
        // The field may come twice. Too many ids are left for the caller to refuse.
        let are_the_fields =
            parsed.as_ref().is_ok_and(|it| start.is_some() && it.raw(name).map(str::as_ptr) == start);
        if !are_the_fields && ids.len() <= crate::MAX_TOKENS {
            ids.clear();
        }
        parsed
    }

    /// Each name with its JSON, repeated ones too.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &ByteString)> + Clone {
        self.entries.iter().map(|(name, json)| (name.as_str(), json))
    }

    /// The last of that name, as in Python. Null counts as absent.
    pub fn raw(&self, name: &str) -> Option<&str> {
        let (_, json) = self.entries.iter().rfind(|(other, _)| other == name)?;
        Some(&**json).filter(|&json| json != "null")
    }

    pub fn has(&self, name: &str) -> bool {
        self.raw(name).is_some()
    }

    pub fn try_get<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Result<Option<T>, Error> {
        self.raw(name).map(serde_json::from_str).transpose()
    }

    /// `None` also if it has another type.
    pub fn get<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Option<T> {
        self.try_get(name).ok()?
    }

    /// Null if it is absent, and true if it is too long to be a setting.
    pub fn small(&self, name: &str) -> Value {
        match self.raw(name) {
            Some(json) if json.len() > MAX_SMALL_BYTES => true.into(),
            _ => self.try_get(name).map_or(true.into(), Option::unwrap_or_default),
        }
    }

    /// Every other value keeps its place and its bytes.
    pub fn rewrite(&self, is_dropped: impl Fn(&str) -> bool, set: &[(&str, Value)]) -> Self {
        let is_kept = |name: &str| !is_dropped(name) && set.iter().all(|(other, _)| *other != name);
        let kept = self.entries().filter(|(name, _)| is_kept(name)).map(|(name, json)| (name, json.clone()));
        kept.chain(set.iter().map(|(name, value)| (*name, value.to_string().into()))).collect()
    }

    /// The size of the body, or of its values once it has been changed.
    pub fn body_bytes(&self) -> usize {
        self.original
            .as_ref()
            .map_or_else(|| self.entries.iter().map(|(_, json)| json.len()).sum(), Bytes::len)
    }

    pub fn is_changed(&self) -> bool {
        self.original.is_none()
    }

    pub fn to_bytes(&self) -> Bytes {
        self.original.clone().unwrap_or_else(|| self.to_string().into())
    }
}

impl fmt::Display for Members {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("{")?;
        for (at, (name, json)) in self.entries().enumerate() {
            write!(f, "{}{}:{json}", if at > 0 { "," } else { "" }, Value::from(name))?;
        }
        f.write_str("}")
    }
}

/// From names, and values that are JSON already.
impl<'a> FromIterator<(&'a str, ByteString)> for Members {
    fn from_iter<T: IntoIterator<Item = (&'a str, ByteString)>>(entries: T) -> Self {
        Self {
            entries: entries.into_iter().map(|(name, json)| (name.into(), json)).collect(),
            original: None,
        }
    }
}

struct Entries<'a>(&'a ByteString);

impl<'a> Visitor<'a> for Entries<'a> {
    type Value = Vec<(String, ByteString)>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some((name, json)) = map.next_entry::<_, &RawValue>()? {
            if entries.len() == MAX_MEMBERS {
                return Err(de::Error::custom(format!("the body has more than {MAX_MEMBERS} fields")));
            }
            entries.push((name, self.0.slice_ref(json.get())));
        }
        Ok(entries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_read_beside_a_rest_of_any_length_unless_a_later_field_replaces_them() {
        for padding in [String::new(), "x".repeat(MAX_SMALL_BYTES)] {
            for (later, expected) in [("", &[1, 2][..]), (r#","prompt":"text""#, &[])] {
                let (json, mut ids) = (format!(r#"{{"a":"{padding}","prompt":[1,2]{later}}}"#), Vec::new());
                Members::parse_with_ids(json.into(), "prompt", &mut ids).unwrap();
                assert_eq!(ids, expected);
            }
        }
    }
}
