//! Facts: short notes stored under keys, which persist across conversations as rows of `MEMORY.md`.

use sentinel_util::text::{find_closest_match, quote_untrusted};

use super::{Result, validation};
use crate::{
    Project,
    memory::{FactCategory, MemoryContents, MemoryFact, MemoryStore},
};

/// Returns the facts in `category` whose key or value contains `query`, ignoring case, sorted by key.
pub fn filter_facts(contents: MemoryContents, query: &str, category: Option<FactCategory>) -> Vec<MemoryFact> {
    let query = query.trim().to_lowercase();
    let is_match = |fact: &MemoryFact| {
        category.is_none_or(|category| category == fact.category)
            && [&fact.key, &fact.value].iter().any(|text| text.to_lowercase().contains(&query))
    };
    contents.facts.into_values().filter(is_match).collect()
}

/// Stores `value` under `key` with secrets masked, replacing any earlier value.
pub fn set_fact(project: &Project, key: &str, value: &str, category: FactCategory) -> Result<MemoryFact> {
    let key = validation::sanitize_text("the key", key)?;
    let value = validation::sanitize_text("the value", value)?;
    // A value such as a password is recognizable as a secret only together with its key.
    let pair = crate::verify::mask_secrets(&format!("{key}={value}"));
    let value = pair.strip_prefix(&format!("{key}=")).map_or(value, String::from);
    Ok(MemoryStore::open(project)?.set_fact(key, value, category)?)
}

/// Deletes the fact `key`, or all facts if it is `None`, and returns the deleted keys. Fails if `key` does not exist.
pub fn clear_facts(project: &Project, key: Option<&str>) -> Result<Vec<String>> {
    let mut store = MemoryStore::open(project)?;
    let mut keys: Vec<_> = store.read_contents()?.facts.into_keys().collect();
    if let Some(key) = key.map(str::trim) {
        if !keys.iter().any(|existing| existing == key) {
            let suggestion = find_closest_match(key, keys.iter().map(String::as_str));
            let hint = suggestion
                .map(|suggestion| format!("; did you mean {}?", quote_untrusted(suggestion)))
                .unwrap_or_default();
            return validation::reject_input(format!("nothing is remembered under {}{hint}", quote_untrusted(key)));
        }
        keys = vec![key.into()];
    }
    if !keys.is_empty() {
        store.clear_facts(keys.clone())?;
    }
    Ok(keys)
}
