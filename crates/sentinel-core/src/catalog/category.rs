//! The service categories defined in `config/categories.toml`.

use std::{collections::HashMap, fmt, str::FromStr, sync::LazyLock};

use sentinel_util::text::{find_closest_match, quote_untrusted};
use serde::{Deserialize, Serialize};

/// An index into the category table. It is serialized and displayed by name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "&'static str")]
pub struct ServiceCategory(u8);

/// The text names no category.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} is not a category; {}", quote_untrusted(text), format_hint(*suggestion))]
pub struct UnknownCategory {
    text: String,
    suggestion: Option<ServiceCategory>,
}

fn format_hint(suggestion: Option<ServiceCategory>) -> String {
    match suggestion {
        Some(category) => format!("did you mean {category}?"),
        None => "`sentinel routescore categories` lists them".into(),
    }
}

#[derive(Deserialize)]
struct CategoryDefinition {
    name: String,
    description: String,
    aliases: Vec<String>,
    keywords: Vec<String>,
}

static CATEGORY_DEFINITIONS: LazyLock<Vec<CategoryDefinition>> = LazyLock::new(|| {
    #[derive(Deserialize)]
    struct Table {
        categories: Vec<CategoryDefinition>,
    }
    toml::from_str::<Table>(include_str!("../../../../config/categories.toml"))
        .expect("the built-in category table is valid")
        .categories
});

impl ServiceCategory {
    /// Returns every category in table order.
    pub fn all() -> impl DoubleEndedIterator<Item = Self> {
        (0..CATEGORY_DEFINITIONS.len() as u8).map(Self)
    }

    /// Returns the fallback category, which is the last in the table.
    pub(crate) fn general() -> Self {
        Self(CATEGORY_DEFINITIONS.len() as u8 - 1)
    }

    /// Returns the category whose keywords occur most often in `text`. A tie goes to the first in the table.
    pub(crate) fn infer_from_text(text: &str) -> Self {
        static CATEGORY_BY_KEYWORD: LazyLock<HashMap<&str, ServiceCategory>> = LazyLock::new(|| {
            let list_words =
                |category: ServiceCategory| category.names().chain(category.keywords().iter().map(String::as_str));
            let specific_categories = ServiceCategory::all().filter(|category| *category != ServiceCategory::general());
            specific_categories.flat_map(|category| list_words(category).map(move |word| (word, category))).collect()
        });
        let mut match_counts = vec![0_usize; CATEGORY_DEFINITIONS.len()];
        for word in text.to_lowercase().split(|character: char| !character.is_alphanumeric() && character != '_') {
            if let Some(category) =
                CATEGORY_BY_KEYWORD.get(word).or_else(|| CATEGORY_BY_KEYWORD.get(word.strip_suffix('s')?))
            {
                match_counts[usize::from(category.0)] += 1;
            }
        }
        let get_match_count = |category: &Self| match_counts[usize::from(category.0)];
        Self::all()
            .rev()
            .max_by_key(get_match_count)
            .filter(|best| get_match_count(best) > 0)
            .unwrap_or_else(Self::general)
    }

    /// Returns the category's name.
    pub fn as_str(self) -> &'static str {
        &self.definition().name
    }

    /// Returns a one-line description.
    pub fn description(self) -> &'static str {
        &self.definition().description
    }

    /// Returns the alternative names that parse to this category.
    pub fn aliases(self) -> &'static [String] {
        &self.definition().aliases
    }

    fn keywords(self) -> &'static [String] {
        &self.definition().keywords
    }

    /// Returns the name, followed by the aliases.
    fn names(self) -> impl Iterator<Item = &'static str> {
        [self.as_str()].into_iter().chain(self.aliases().iter().map(String::as_str))
    }

    fn definition(self) -> &'static CategoryDefinition {
        &CATEGORY_DEFINITIONS[usize::from(self.0)]
    }

    fn find_by_name(word: &str) -> Option<Self> {
        Self::all().find(|category| category.names().any(|name| name == word))
    }
}

impl FromStr for ServiceCategory {
    type Err = UnknownCategory;

    fn from_str(text: &str) -> Result<Self, UnknownCategory> {
        let word = text.trim().to_lowercase().replace(['-', ' '], "_");
        Self::find_by_name(&word).ok_or_else(|| {
            let closest_name = find_closest_match(&word, Self::all().flat_map(Self::names));
            UnknownCategory { text: text.to_owned(), suggestion: closest_name.and_then(Self::find_by_name) }
        })
    }
}

impl TryFrom<String> for ServiceCategory {
    type Error = UnknownCategory;

    fn try_from(text: String) -> Result<Self, UnknownCategory> {
        text.parse()
    }
}

impl From<ServiceCategory> for &'static str {
    fn from(category: ServiceCategory) -> Self {
        category.as_str()
    }
}

impl fmt::Display for ServiceCategory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for ServiceCategory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn each_keyword_belongs_to_one_category() {
        assert_eq!((ServiceCategory::all().count(), ServiceCategory::general().as_str()), (15, "general"));
        let mut seen = HashSet::new();
        for category in ServiceCategory::all() {
            assert!(category.names().all(|name| name.parse() == Ok(category)), "{category}");
            for word in category.names().chain(category.keywords().iter().map(String::as_str)) {
                assert!(seen.insert(word), "{word}");
            }
        }
    }

    #[test]
    fn infers_category_from_keywords() {
        for (text, expected) in [
            ("/v1/chat/completions", "inference"),
            ("Search for Stocks and their tickers", "market_data"),
            ("image search", "web_search"),
            ("Research into other gasoline", "general"),
            ("", "general"),
        ] {
            assert_eq!(ServiceCategory::infer_from_text(text).as_str(), expected, "{text}");
        }
    }

    #[test]
    fn normalizes_names_and_suggests_closest_match() {
        for text in ["Web-Search", " web search ", "SERP"] {
            assert_eq!(text.parse::<ServiceCategory>().unwrap().as_str(), "web_search");
        }
        assert_eq!(
            "serch".parse::<ServiceCategory>().unwrap_err().to_string(),
            "\"serch\" is not a category; did you mean web_search?"
        );
        assert!("".parse::<ServiceCategory>().unwrap_err().to_string().contains("routescore categories"));
    }
}
