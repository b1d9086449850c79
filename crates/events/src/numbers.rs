//! The numbers in events, in whichever width an encoder chose.

use xxhash_rust::xxh3::xxh3_64;

use crate::EngineHash;
use crate::error::Fault;
use crate::msgpack::Head;

/// Above this a float no longer names one integer.
const MAX_EXACT_FLOAT: f64 = (1u64 << 53) as f64;

#[inline(always)]
pub(crate) fn integer<T: TryFrom<u64> + TryFrom<i64>>(head: Head) -> Result<T, Fault> {
    match head {
        Head::Unsigned(value) => T::try_from(value).ok(),
        Head::Negative(value) => T::try_from(value).ok(),
        Head::Float(value) if value.fract() == 0.0 && value.abs() <= MAX_EXACT_FLOAT => {
            T::try_from(value as i64).ok()
        }
        _ => None,
    }
    .ok_or(Fault::Invalid)
}

#[inline(always)]
pub(crate) fn hash(head: Head) -> Result<EngineHash, Fault> {
    Ok(EngineHash(match head {
        Head::Unsigned(value) => value,
        Head::Binary([]) | Head::Text([]) => return Err(Fault::Invalid),
        Head::Binary(digest) => match digest.last_chunk() {
            Some(tail) => u64::from_be_bytes(*tail),
            None => digest.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)),
        },
        // Eight characters of a hex digest would be only 32 bits.
        Head::Text(digest) => xxh3_64(digest),
        other => integer::<i64>(other)?.cast_unsigned(),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::msgpack::Reader;

    fn head(bytes: &[u8]) -> Head<'_> {
        Reader { rest: bytes }.head().unwrap()
    }

    #[test]
    fn every_width_gives_the_same_number() {
        let forms: [&[u8]; 11] = [
            b"\x05",
            b"\xcc\x05",
            b"\xcd\0\x05",
            b"\xce\0\0\0\x05",
            b"\xcf\0\0\0\0\0\0\0\x05",
            b"\xd0\x05",
            b"\xd1\0\x05",
            b"\xd2\0\0\0\x05",
            b"\xd3\0\0\0\0\0\0\0\x05",
            b"\xca\x40\xa0\0\0",
            b"\xcb\x40\x14\0\0\0\0\0\0",
        ];
        for form in forms {
            assert_eq!(integer::<u32>(head(form)), Ok(5), "{form:x?}");
            assert_eq!(hash(head(form)), Ok(EngineHash(5)), "{form:x?}");
        }
    }

    #[test]
    fn negatives_are_hashes_but_not_counts() {
        let forms: [&[u8]; 5] = [
            b"\xfe",
            b"\xd0\xfe",
            b"\xd1\xff\xfe",
            b"\xd2\xff\xff\xff\xfe",
            b"\xd3\xff\xff\xff\xff\xff\xff\xff\xfe",
        ];
        for form in forms {
            assert_eq!(integer::<u32>(head(form)), Err(Fault::Invalid), "{form:x?}");
            assert_eq!(hash(head(form)), Ok(EngineHash(u64::MAX - 1)), "{form:x?}");
        }
    }

    #[test]
    fn overflow_fractions_and_other_types_are_refused() {
        assert_eq!(integer::<u32>(Head::Unsigned(1 << 32)), Err(Fault::Invalid));
        assert_eq!(integer::<u32>(Head::Text(b"5")), Err(Fault::Invalid));
        let floats = [1.5, 1e19, f64::NAN, f64::INFINITY].map(Head::Float);
        for bad in floats.into_iter().chain([Head::Nil, Head::Other, Head::Array(0), Head::Binary(b"")]) {
            assert_eq!(integer::<u64>(bad), Err(Fault::Invalid), "{bad:?}");
            assert_eq!(hash(bad), Err(Fault::Invalid), "{bad:?}");
        }
    }

    #[test]
    fn a_digest_equals_the_integer_that_vllm_makes_of_it() {
        let digest: Vec<u8> = (1..=32).collect();
        assert_eq!(hash(Head::Binary(&digest)), Ok(EngineHash(0x191a_1b1c_1d1e_1f20)));
        assert_eq!(hash(Head::Binary(&[1, 2])), Ok(EngineHash(0x0102)));
    }
}
