//! Finds and masks secrets in text, using the rules in `config/secrets.toml`.

use std::{ops::Range, sync::LazyLock};

use crate::detect::{DetectionRuleFile, RuleDetector};

/// The text that replaces a secret.
pub const MASK_PLACEHOLDER: &str = "[masked]";
/// The minimum length of a secret from the environment. A shorter value, such as `true`, would mask ordinary words.
const MIN_KNOWN_SECRET_BYTES: usize = 8;

/// The final words of variable names that indicate a secret.
const SECRET_NAME_WORDS: [&str; 9] =
    ["KEY", "APIKEY", "TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASS", "MNEMONIC", "CREDENTIALS"];

static SECRET_DETECTOR: LazyLock<RuleDetector> = LazyLock::new(|| RuleDetector::new(load_secret_rules().rules));

/// Parses the built-in secret detection rules.
pub fn load_secret_rules() -> DetectionRuleFile {
    toml::from_str(include_str!("../../../config/secrets.toml")).expect("the built-in secret rules are valid")
}

/// Returns `text` with each detected secret and each of `known_values` replaced by [`MASK_PLACEHOLDER`].
pub fn mask_secrets(text: &str, known_values: &[String]) -> String {
    let known_ranges = known_values
        .iter()
        .flat_map(|value| text.match_indices(value).map(|(start, value)| start..start + value.len()));
    mask_ranges(text.as_bytes(), find_secret_ranges(text).into_iter().chain(known_ranges).collect())
}

/// Returns `text` with each of `ranges` replaced by [`MASK_PLACEHOLDER`]. Overlapping ranges are merged.
pub fn mask_ranges(text: &[u8], mut ranges: Vec<Range<usize>>) -> String {
    ranges.sort_by_key(|range| range.start);
    let mut masked = String::with_capacity(text.len());
    let mut consumed_end = 0;
    for range in ranges {
        if range.start >= consumed_end {
            masked.extend([&String::from_utf8_lossy(&text[consumed_end..range.start]), MASK_PLACEHOLDER]);
        }
        consumed_end = consumed_end.max(range.end);
    }
    masked + &String::from_utf8_lossy(&text[consumed_end..])
}

/// Returns the byte ranges of all possible secrets in `text`. Unlike a scan, it applies no allowlist or entropy filter.
pub fn find_secret_ranges(text: &str) -> Vec<Range<usize>> {
    SECRET_DETECTOR
        .find_matches(text.as_bytes(), |rule| !rule.scan_only)
        .into_iter()
        .map(|detection| detection.capture_range)
        .collect()
}

/// Returns the values of the environment `variables` whose names indicate a secret.
pub fn collect_secret_values(variables: impl Iterator<Item = (String, String)>) -> Vec<String> {
    let is_secret = |(name, value): &(String, String)| {
        let is_path = value.starts_with('/') && value[1..].contains('/');
        let name = name.to_ascii_uppercase();
        // These URLs either act as a credential or may contain one.
        let is_secret_url = ["WEBHOOK", "WEBHOOK_URL"].iter().any(|suffix| name.ends_with(suffix))
            || (name.starts_with("SENTINEL__") && name.ends_with("__URL"));
        value.len() >= MIN_KNOWN_SECRET_BYTES
            && !is_path
            && (is_secret_url || name.rsplit('_').next().is_some_and(|last| SECRET_NAME_WORDS.contains(&last)))
    };
    variables.filter(is_secret).map(|(_, value)| value).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_only_the_secret() {
        let token_body = "Ab1".repeat(12);
        for (before, secret, after) in [
            ("a\n", format!("-----BEGIN EC PRIVATE KEY-----\n{token_body}\n-----END EC PRIVATE KEY-----"), "\nb"),
            ("with ", format!("ghp_{token_body}"), "."),
            ("(", format!("sk-ant-{token_body}"), ")"),
            ("id ", format!("AKIA{}", "A1".repeat(8)), ""),
            ("", format!("eyJ{token_body}.{token_body}.{token_body}"), " é"),
            ("-H 'Authorization: Bearer ", token_body.clone(), "'"),
            ("postgres://app:", "hunter2".into(), "@db/app"),
            ("postgres://app:", "hun@ter@2".into(), "@db/a@b"),
            ("curl -s \\\n -u admin:", "hunter2".into(), " a.test"),
            ("curl -su 'admin:", "hunter 2".into(), "' a.test"),
            ("curl --user=admin:", "hunter2".into(), " a.test"),
            ("curl -b session=", "hunter2".into(), " a.test"),
            ("curl --cookie 'a=", "hunter2; b=c".into(), "' a.test"),
            ("-H 'Cookie: a=", "hunter2".into(), "'"),
            ("DB_PASSWORD=", "hunter2".into(), " make"),
            ("{\"apiKey\": \"", token_body.clone(), "\"}"),
            ("cast --private-key ", format!("0x{token_body}"), " send"),
        ] {
            assert_eq!(
                mask_secrets(&format!("{before}{secret}{after}"), &[]),
                format!("{before}{MASK_PLACEHOLDER}{after}")
            );
        }
    }

    #[test]
    fn does_not_mask_ordinary_output() {
        for text in [
            "test token::parses_a_secret ... ok",
            "TOKEN=$CI_TOKEN make",
            "https://a.test:8443/b@c",
            "docker run -u 1000:1000 --user 0:0 a; date -u +%H:%M",
            "curl -u \"me:$PASS\" -b jar.txt https://a.test",
            "task-runner-with-a-long-name",
        ] {
            assert_eq!(mask_secrets(text, &[]), text);
        }
    }

    #[test]
    fn masks_values_of_secret_variables() {
        let variables =
            [("My_Token", "plain words"), ("SSH_KEY", "/home/a/key"), ("API_KEY", "true"), ("KEYMAP", "colemak-dh")];
        let known_values =
            collect_secret_values(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
        assert_eq!(known_values, ["plain words"]);
        assert_eq!(
            mask_secrets("token=plain words!", &known_values),
            "token=plain words!".replace("plain words", MASK_PLACEHOLDER)
        );
    }
}
