//! Canonical JSON, so that a document's hash is unaffected by reformatting or line-ending conversion.

use std::{collections::BTreeMap, fmt, marker::PhantomData};

use sentinel_util::text::quote_untrusted;
use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, Visitor},
};
use serde_json::value::RawValue;

const MAX_NESTING_DEPTH: usize = 64;

/// Returns `text` with sorted keys, no whitespace and minimal escapes. Numbers are copied verbatim, since rounding
/// could make distinct values equal. Fails on invalid JSON, duplicate keys or excessive nesting.
pub fn canonicalize_json(text: &str) -> serde_json::Result<String> {
    let mut output = String::new();
    write_canonical_value(serde_json::from_str(text)?, 0, &mut output)?;
    Ok(output)
}

/// Like [`canonicalize_json`] for the object in `text`, but omits its top-level member `key`.
pub fn canonicalize_json_without_key(text: &str, key: &str) -> serde_json::Result<String> {
    let UniqueKeyMap(mut fields) = serde_json::from_str(text)?;
    let mut output = String::new();
    fields.remove(key);
    write_canonical_object(fields, 0, &mut output)?;
    Ok(output)
}

fn write_canonical_value(value: &RawValue, depth: usize, output: &mut String) -> serde_json::Result<()> {
    if depth > MAX_NESTING_DEPTH {
        return Err(Error::custom(format_args!("the nesting depth exceeds {MAX_NESTING_DEPTH}")));
    }
    let text = value.get();
    match text.as_bytes().first() {
        Some(b'{') => write_canonical_object(parse_fragment::<UniqueKeyMap<_>>(text)?.0, depth, output)?,
        Some(b'[') => {
            output.push('[');
            for (index, item) in parse_fragment::<Vec<_>>(text)?.into_iter().enumerate() {
                if index > 0 {
                    output.push(',');
                }
                write_canonical_value(item, depth + 1, output)?;
            }
            output.push(']');
        }
        Some(b'"') if text.contains('\\') => output.push_str(&serde_json::to_string(&parse_fragment::<String>(text)?)?),
        _ => output.push_str(text),
    }
    Ok(())
}

fn write_canonical_object(
    fields: BTreeMap<String, &RawValue>,
    depth: usize,
    output: &mut String,
) -> serde_json::Result<()> {
    output.push('{');
    for (index, (key, value)) in fields.into_iter().enumerate() {
        if index > 0 {
            output.push(',');
        }
        output.extend([&serde_json::to_string(&key)?, ":"]);
        write_canonical_value(value, depth + 1, output)?;
    }
    output.push('}');
    Ok(())
}

/// Parses a fragment of the document. Errors omit the position, which would be relative to the fragment.
fn parse_fragment<'a, T: Deserialize<'a>>(text: &'a str) -> serde_json::Result<T> {
    serde_json::from_str(text).map_err(|error| {
        let message = error.to_string();
        Error::custom(message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause))
    })
}

/// A JSON object that rejects duplicate keys, which could display one value to a reader while another is verified.
pub(super) struct UniqueKeyMap<V>(pub BTreeMap<String, V>);

impl<'de, V: Deserialize<'de>> Deserialize<'de> for UniqueKeyMap<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(UniqueKeyMapVisitor(PhantomData))
    }
}

struct UniqueKeyMapVisitor<V>(PhantomData<V>);

impl<'de, V: Deserialize<'de>> Visitor<'de> for UniqueKeyMapVisitor<V> {
    type Value = UniqueKeyMap<V>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<UniqueKeyMap<V>, A::Error> {
        let mut fields = BTreeMap::new();
        while let Some(key) = map.next_key::<String>()? {
            if fields.contains_key(&key) {
                return Err(Error::custom(format_args!("duplicate key {}", quote_untrusted(&key))));
            }
            fields.insert(key, map.next_value()?);
        }
        Ok(UniqueKeyMap(fields))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normalizes_formatting_and_preserves_values() {
        let text = " {\r\n\t\"b\" : [ 1.50 , 18446744073709551617, null ],\"a\":{\"\\u00e9\":\"\\/\\u000a\"} } ";
        assert_eq!(canonicalize_json(text).unwrap(), r#"{"a":{"é":"/\n"},"b":[1.50,18446744073709551617,null]}"#);
        assert_eq!(canonicalize_json_without_key(text, "b").unwrap(), r#"{"a":{"é":"/\n"}}"#);
        for (text, cause) in [
            (r#"[{"a":1,"\u0061":2}]"#, "duplicate key \"a\""),
            (&format!("{}{}", "[".repeat(99), "]".repeat(99)), "the nesting depth exceeds 64"),
            ("{}\n{}", "trailing characters at line 2 column 1"),
        ] {
            assert_eq!(canonicalize_json(text).unwrap_err().to_string(), cause);
        }
    }
}
