//! Hashes made by the engines' own functions.

use kvatlas_hash::{Algorithm, Chains, Digest, Extra, Extras, KeyStyle};
use serde_json::Value;

fn read(engine: &str) -> Value {
    let path = format!("{}/../../fixtures/hashes/{engine}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn digest(hex: &Value) -> Digest {
    let (bytes, mut digest) = (hex::decode(hex.as_str().unwrap()).unwrap(), Digest::default());
    digest.0[..bytes.len()].copy_from_slice(&bytes);
    digest
}

fn numbers<T: serde::de::DeserializeOwned>(list: &Value) -> Vec<T> {
    serde_json::from_value(list.clone()).unwrap()
}

fn key<'a>(key: &'a Value, embeddings: &'a [u8]) -> Extra<'a> {
    let text = |value: &'a Value| value.as_str().unwrap().as_bytes();
    match (key, key[0].as_str()) {
        (Value::Number(number), _) => Extra::AdapterNumber(number.as_i64().unwrap()),
        // Without a tag, a name, a salt and a bare identifier are hashed alike.
        (Value::String(_), _) => Extra::Salt(text(key)),
        (Value::Object(_), _) | (_, Some("prompt_embeds")) => Extra::Embeddings(embeddings),
        (_, Some("lora")) => Extra::Adapter { name: text(&key[1]), path: text(&key[2]) },
        (_, Some("mm")) => Extra::Media { id: text(&key[1]), offset: key[2].as_i64() },
        (_, Some("cache_salt")) => Extra::Salt(text(&key[1])),
        _ => Extra::Media { id: text(&key[0]), offset: key[1].as_i64() },
    }
}

/// Every vector as a chain, with the digests that it must give.
fn all_vectors() -> (Chains, Vec<(String, Vec<Digest>)>) {
    let (mut batch, mut expected) = (Chains::default(), Vec::new());
    for vector in read("vllm")["blocks"].as_array().unwrap() {
        let (name, case) = (vector["algo"].as_str().unwrap(), vector["case"].as_str().unwrap());
        let is_integer = name == "sha256" && vector["hash_type"] == "int";
        let algorithm = if is_integer { Algorithm::Sha256Integer } else { name.parse().unwrap() };
        // A pickle shows whether two equal strings are one object, which no event tells.
        if case.ends_with("one string object") && !name.contains("cbor") {
            continue;
        }
        let style = if vector["version"] == "0.35.0" { KeyStyle::Tagged } else { KeyStyle::Bare };
        let (keys, lookahead) = match vector["extra_keys"].as_array() {
            Some(items) if case.starts_with("lookahead") => (&items[0], numbers(&items[1..].into())),
            _ => (&vector["extra_keys"], Vec::new()),
        };
        let embeddings = [&keys[0]["bytes"], &keys[0][1]["bytes"]].into_iter().find_map(Value::as_str);
        let embeddings = hex::decode(embeddings.unwrap_or_default()).unwrap();
        let keys: Vec<_> = keys.as_array().into_iter().flatten().map(|it| key(it, &embeddings)).collect();
        batch.begin(algorithm, style, digest(&vector["parent"]), None);
        let extras = Extras { keys: &keys, lookahead: &lookahead };
        assert!(batch.push(&numbers(&vector["token_ids"]), extras, vector["wire_u64"].as_u64()));
        expected.push((format!("{} {name} {case}", vector["version"]), vec![digest(&vector["digest"])]));
    }
    // The ids of a media item's placeholders have more than 32 bits, and no prompt that is scored has such.
    let is_text =
        |vector: &&Value| numbers::<u64>(&vector["token_ids"]).iter().all(|&id| id <= u32::MAX.into());
    for vector in read("sglang")["vectors"].as_array().unwrap().iter().filter(is_text) {
        let style = if vector["format"] == "dynamo" { KeyStyle::Tagged } else { KeyStyle::Bare };
        let (salt, size) = (vector["cache_salt"].as_str(), vector["page_size"].as_u64().unwrap() as usize);
        batch.begin(Algorithm::Sglang, style, Algorithm::Sglang.root("", salt), salt);
        let tokens: Vec<u32> = numbers(&vector["token_ids"]);
        for (page, hash) in numbers::<i64>(&vector["block_hashes"]).into_iter().enumerate() {
            let (ids, hash) =
                (&tokens[page * size..][..size + usize::from(vector["bigram"] == true)], Some(hash as u64));
            assert!(batch.push(&ids[..size], Extras { keys: &[], lookahead: &ids[size..] }, hash));
        }
        expected
            .push((vector.to_string(), vector["digests"].as_array().unwrap().iter().map(digest).collect()));
    }
    (batch, expected)
}

pub(crate) fn check_with(hash: impl FnOnce(&mut Chains)) {
    let (mut batch, expected) = all_vectors();
    hash(&mut batch);
    assert_eq!(expected.len(), 403 - 2 + 14);
    for (chain, (case, digests)) in expected.into_iter().enumerate() {
        assert_eq!(batch.hashes(chain).map(|hash| hash.1).collect::<Vec<_>>(), digests, "{case}");
        assert_eq!(batch.agreeing(chain), digests.len(), "{case}");
    }
}

#[test]
fn the_cpu_gives_every_reproducible_vector() {
    check_with(Chains::hash_on_cpu);
}

#[test]
fn every_seed_gives_its_root() {
    let vectors = read("vllm")["none_hashes"].take();
    let seeded: Vec<_> = vectors.as_array().unwrap().iter().filter(|it| it["reproducible"] == true).collect();
    assert!(seeded.len() > 50);
    for vector in seeded {
        let algorithm: Algorithm = vector["algo"].as_str().unwrap().parse().unwrap();
        assert_eq!(
            algorithm.root(vector["seed_string"].as_str().unwrap(), None),
            digest(&vector["none_hash"])
        );
    }
}
