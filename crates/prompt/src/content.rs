//! A request's content, read without a tokenizer.
//!
//! A conversation's next turn must begin with the same bytes. So whatever clients move or change between turns is
//! left out, and a text is the same whether it comes alone or as a part.

use std::fmt;

use kvatlas_route::{Fingerprint, Fingerprinter};
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::Request;
use crate::conversation::BILLING_HEADER;

/// An image or a sound counts for about a thousand tokens.
static MEDIA_PADDING: [u8; 4096] = [0; 4096];
const MAX_PADDED_ITEMS: usize = 1024;

/// In the order in which prompts have them.
const FIELDS: [(&str, Part); 9] = [
    ("tools", Part::Data),
    ("documents", Part::Data),
    ("system", Part::Message),
    ("instructions", Part::Message),
    ("messages", Part::Message),
    ("input", Part::Message),
    ("image_data", Part::Address),
    ("video_data", Part::Address),
    ("audio_data", Part::Address),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Media {
    #[default]
    None,
    Inline,
    /// Some would have to be fetched, or the request cannot be read far enough to tell.
    Remote,
}

#[derive(Debug)]
pub struct Content {
    pub fingerprint: Fingerprint,
    pub media: Media,
}

impl Content {
    pub fn of(request: &Request) -> Self {
        let mut reader = Reader::default();
        for (name, part) in
            request.route.text_field().map(|name| (name, Part::Data)).into_iter().chain(FIELDS)
        {
            let Some(json) = request.members.raw(name) else { continue };
            let walk = Walk { reader: &mut reader, part };
            if walk.deserialize(&mut serde_json::Deserializer::from_str(json)).is_err() {
                // Its bytes still tell it from other requests.
                reader.print.add(json.as_bytes());
                reader.media = Media::Remote;
            }
        }
        Self { fingerprint: reader.print.finish(), media: reader.media }
    }
}

#[derive(Default)]
struct Reader {
    print: Fingerprinter,
    media: Media,
    media_items: usize,
}

/// What a JSON value is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Message,
    /// The model sees all of it, with its keys.
    Data,
    /// A URL of media, or an object with one.
    Address,
    /// The media itself.
    Payload,
}

impl Part {
    /// `None` for a field that the model does not see.
    fn of_field(self, key: &str) -> Option<Self> {
        Some(match (self, key) {
            (_, "cache_control")
            | (Self::Message, "role" | "type" | "signature" | "encrypted_content" | "annotations") => {
                return None;
            }
            (Self::Message, "input" | "arguments") => Self::Data,
            (Self::Message, "source" | "input_audio" | "file") | (Self::Address, "url") => Self::Address,
            (Self::Message, _)
                if key.ends_with("_url") || ["image", "image_pil", "audio", "video"].contains(&key) =>
            {
                Self::Address
            }
            (Self::Message, _) if key.ends_with("_embeds") => Self::Payload,
            (Self::Message | Self::Address, "file_data") | (Self::Address, "data") => Self::Payload,
            (Self::Address, _) => Self::Message,
            _ => self,
        })
    }
}

struct Walk<'a> {
    reader: &'a mut Reader,
    part: Part,
}

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        let Reader { print, media, media_items } = self.reader;
        match self.part {
            Part::Message if text.starts_with(BILLING_HEADER) => {
                print.add(text.split_once('\n').unwrap_or_default().1.as_bytes())
            }
            Part::Message | Part::Data => print.add(text.as_bytes()),
            Part::Address | Part::Payload => {
                let is_inline = self.part == Part::Payload || text.starts_with("data:");
                *media = (*media).max(if is_inline { Media::Inline } else { Media::Remote });
                print.add_without_length(text.as_bytes());
                *media_items += 1;
                print.add(if *media_items <= MAX_PADDED_ITEMS { &MEDIA_PADDING } else { &[] });
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Walk { reader: self.reader, part: self.part })?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some(key) = fields.next_key::<String>()? {
            let Some(part) = self.part.of_field(&key) else {
                fields.next_value::<IgnoredAny>()?;
                continue;
            };
            if self.part == Part::Data {
                self.reader.print.add(key.as_bytes());
            }
            fields.next_value_seed(Walk { reader: self.reader, part })?;
        }
        Ok(())
    }

    fn visit_f64<E>(self, number: f64) -> Result<(), E> {
        self.reader.print.add(&(number as f32).to_le_bytes());
        Ok(())
    }

    fn visit_u64<E: serde::de::Error>(self, number: u64) -> Result<(), E> {
        self.visit_f64(number as f64)
    }

    fn visit_i64<E: serde::de::Error>(self, number: i64) -> Result<(), E> {
        self.visit_f64(number as f64)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<(), E> {
        self.reader.print.add(&[flag.into()]);
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use kvatlas_wire::{Members, Route};
    use serde_json::{Value, json};

    use super::*;
    use crate::Dialect;

    fn content(body: Value) -> Content {
        let members = Members::parse(body.to_string()).unwrap();
        Content::of(&Request { route: Route::Messages, members, dialect: Dialect::Vllm })
    }

    fn with_part(part: Value) -> Content {
        content(json!({"messages": [{"role": "user", "content": [part]}]}))
    }

    #[test]
    fn the_next_turn_extends_this_one_whatever_an_agent_moves() {
        let text = "word ".repeat(999);
        let billing = |nonce| json!([{"type": "text", "text": format!("{BILLING_HEADER}: {nonce}")}]);
        let marked = json!([{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]);
        let first = content(json!({"system": billing(1), "messages": [{"role": "user", "content": marked}]}));
        let messages = json!([{"role": "user", "content": text}, {"role": "assistant", "content": text}]);
        let mark = first.fingerprint.last_mark().unwrap();
        assert!(content(json!({"messages": messages, "system": billing(22)})).fingerprint.has_mark(mark));
        assert!(!content(json!({"messages": messages, "system": "other"})).fingerprint.has_mark(mark));
    }

    #[test]
    fn images_differ_by_their_bytes_but_count_alike() {
        let [small, large] = [1, 99_999].map(|size| {
            with_part(json!({"image_url": {"url": format!("data:,{}", "a".repeat(size))}})).fingerprint
        });
        assert!(small.bytes == large.bytes && small.last_mark() != large.last_mark());
    }

    #[test]
    fn any_media_that_an_engine_would_fetch_is_remote() {
        for (part, media) in [
            (json!({"type": "image_url", "image_url": {"url": "data:,", "detail": "low"}}), Media::Inline),
            (json!({"source": {"type": "base64", "media_type": "image/png", "data": "AA"}}), Media::Inline),
            (json!({"input_audio": {"data": "AA", "format": "wav"}}), Media::Inline),
            (json!({"image_url": {"url": "http://a.invalid"}}), Media::Remote),
            (json!({"type": "input_image", "image_url": "file:///a"}), Media::Remote),
            (json!({"image_pil": "http://a.invalid"}), Media::Remote),
            (json!({"video_url": {"url": " data:,"}}), Media::Remote),
            (
                json!({"type": "tool_result", "content": [{"source": {"url": "http://a.invalid"}}]}),
                Media::Remote,
            ),
            (json!({"type": "tool_use", "input": {"image_url": "http://a.invalid"}}), Media::None),
        ] {
            assert_eq!(with_part(part.clone()).media, media, "{part}");
        }
    }
}
