//! The algorithms, and where their chains start.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use strum::{Display, EnumString, IntoStaticStr, VariantArray};
use thiserror::Error;
use xxhash_rust::xxh3::xxh3_128;

use crate::{cbor, pickle};

/// The kernel knows these by their numbers.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[strum(parse_err_ty = UnknownAlgorithm, parse_err_fn = unknown)]
pub enum Algorithm {
    Sha256 = 0,
    Sha256Cbor = 1,
    Xxhash = 2,
    XxhashCbor = 3,
    #[serde(rename = "sha256_cbor_64bit")]
    #[strum(serialize = "sha256_cbor_64bit")]
    Sha256Cbor64 = 4,
    /// What `sha256` meant before vLLM 0.10.2, when digests were integers.
    Sha256Integer = 5,
    #[serde(rename = "sglang_sha256")]
    #[strum(serialize = "sglang_sha256")]
    Sglang = 6,
}

#[derive(Clone, Debug, Error)]
#[error("{0:?} is not a hash algorithm; they are {names}", names = known_names())]
pub struct UnknownAlgorithm(String);

fn known_names() -> String {
    Algorithm::VARIANTS.iter().map(|it| it.name()).collect::<Vec<_>>().join(", ")
}

fn unknown(name: &str) -> UnknownAlgorithm {
    UnknownAlgorithm(name.to_owned())
}

/// A block's whole hash, of which events mostly give only 64 bits. Unused bytes at the end are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// The parent of an unsalted SGLang chain, which adds no bytes to its first page.
    pub(crate) const NONE: Self = Self([0; 32]);
}

impl Algorithm {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn digest_bytes(self) -> usize {
        match self {
            Self::Xxhash | Self::XxhashCbor => 16,
            Self::Sha256Cbor64 => 8,
            _ => 32,
        }
    }

    pub(crate) fn is_xxhash(self) -> bool {
        matches!(self, Self::Xxhash | Self::XxhashCbor)
    }

    pub(crate) fn is_cbor(self) -> bool {
        matches!(self, Self::Sha256Cbor | Self::XxhashCbor | Self::Sha256Cbor64)
    }

    /// The parent of a prompt's first block. vLLM derives it from the seed, and SGLang from the salt.
    pub fn root(self, seed: &str, salt: Option<&str>) -> Digest {
        let mut message = Vec::new();
        match (self, salt) {
            (Self::Sglang, None) => return Digest::NONE,
            (Self::Sglang, Some(salt)) => {
                message.extend([b"sglang-cache-salt-v1\0", salt.as_bytes()].concat())
            }
            _ if self.is_cbor() => cbor::text(&mut message, seed.as_bytes()),
            _ => pickle::lone_text(&mut message, seed.as_bytes()),
        }
        self.digest(&message)
    }

    pub(crate) fn digest(self, message: &[u8]) -> Digest {
        if self.is_xxhash() {
            Digest(bytemuck::cast([xxh3_128(message).to_be_bytes(), [0; 16]]))
        } else {
            self.cut(Sha256::digest(message).into())
        }
    }

    #[inline]
    pub(crate) fn cut(self, sha256: [u8; 32]) -> Digest {
        let [.., last]: [[u8; 8]; 4] = bytemuck::cast(sha256);
        Digest(if self == Self::Sha256Cbor64 {
            bytemuck::cast([last, [0; 8], [0; 8], [0; 8]])
        } else {
            sha256
        })
    }

    /// The 64 bits that events give.
    #[inline]
    pub(crate) fn published(self, digest: &Digest, namespace: &Digest) -> u64 {
        let words: [[u8; 8]; 4] = bytemuck::cast(digest.0);
        match self {
            Self::Sglang if *namespace != Digest::NONE => {
                let inside = Sha256::new().chain_update(namespace.0).chain_update(words[0]).finalize();
                self.published(&Digest(inside.into()), &Digest::NONE)
            }
            Self::Sglang => u64::from_be_bytes(words[0]),
            _ => u64::from_be_bytes(words[self.digest_bytes() / 8 - 1]),
        }
    }
}

/// What SGLang's `dynamo` event format mixes into the published hashes of a salted chain.
pub(crate) fn sglang_namespace(salt: &str) -> Digest {
    let length = (salt.len() as u64).to_le_bytes();
    Algorithm::Sglang.digest(&[&b"sglang-kv-event-namespace-v1\0\x01"[..], &length, salt.as_bytes()].concat())
}
