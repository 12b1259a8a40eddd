//! Host patterns and collections of them. A lookup is linear in the host's labels, whatever the number of patterns.

use std::{collections::HashMap, iter, net::IpAddr, str::FromStr, sync::Arc};

use serde::{Deserialize, Deserializer};

use super::{Host, HostError};

/// A pattern that matches hosts.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub enum HostPattern {
    /// `example.com`, which matches that name and its subdomains, or an IP address, which matches only itself.
    HostAndSubdomains(Host),
    /// `*.example.com`, which matches only the subdomains.
    SubdomainsOnly(Arc<str>),
}

impl FromStr for HostPattern {
    type Err = HostError;

    fn from_str(text: &str) -> Result<Self, HostError> {
        let text = text.trim();
        match text.strip_prefix("*.").map(str::parse) {
            Some(Ok(Host::Name(name))) => Ok(Self::SubdomainsOnly(name)),
            _ => text.parse().map(Self::HostAndSubdomains),
        }
    }
}

impl TryFrom<String> for HostPattern {
    type Error = HostError;

    fn try_from(text: String) -> Result<Self, HostError> {
        text.parse()
    }
}

/// A map from host patterns to values.
#[derive(Clone, Debug, PartialEq)]
pub struct HostMap<V> {
    domains: HashMap<Arc<str>, V>,
    wildcard_domains: HashMap<Arc<str>, V>,
    addresses: HashMap<IpAddr, V>,
}

impl<V> HostMap<V> {
    /// Returns the value of the most specific pattern that matches `host`.
    pub fn get(&self, host: &Host) -> Option<&V> {
        match host {
            Host::Ip(ip) => self.addresses.get(ip),
            Host::Name(name) => self.domains.get(name).or_else(|| {
                iter::successors(Some(&**name), |name| name.split_once('.').map(|(_, parent)| parent))
                    .skip(1)
                    .find_map(|parent| self.wildcard_domains.get(parent).or_else(|| self.domains.get(parent)))
            }),
        }
    }

    /// Returns the number of patterns.
    pub fn len(&self) -> usize {
        self.domains.len() + self.wildcard_domains.len() + self.addresses.len()
    }

    /// Returns whether the map has no patterns.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<V> Default for HostMap<V> {
    fn default() -> Self {
        Self { domains: HashMap::new(), wildcard_domains: HashMap::new(), addresses: HashMap::new() }
    }
}

impl<V> FromIterator<(HostPattern, V)> for HostMap<V> {
    fn from_iter<I: IntoIterator<Item = (HostPattern, V)>>(entries: I) -> Self {
        let mut map = Self::default();
        for (pattern, value) in entries {
            match pattern {
                HostPattern::HostAndSubdomains(Host::Name(name)) => map.domains.insert(name, value),
                HostPattern::HostAndSubdomains(Host::Ip(ip)) => map.addresses.insert(ip, value),
                HostPattern::SubdomainsOnly(name) => map.wildcard_domains.insert(name, value),
            };
        }
        map
    }
}

impl<'de, V: Deserialize<'de>> Deserialize<'de> for HostMap<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(HashMap::<HostPattern, V>::deserialize(deserializer)?.into_iter().collect())
    }
}

/// A set of host patterns.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Vec<HostPattern>")]
pub struct HostSet(HostMap<()>);

impl HostSet {
    /// Returns whether any pattern matches `host`.
    pub fn matches_host(&self, host: &Host) -> bool {
        self.0.get(host).is_some()
    }

    /// Returns the patterns in policy syntax, sorted.
    pub fn list_patterns(&self) -> Vec<String> {
        let HostMap { domains, wildcard_domains, addresses } = &self.0;
        let mut patterns: Vec<_> = domains.keys().map(|name| name.to_string()).collect();
        patterns.extend(wildcard_domains.keys().map(|name| format!("*.{name}")));
        patterns.extend(addresses.keys().map(IpAddr::to_string));
        patterns.sort();
        patterns
    }

    /// Returns the number of patterns.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns whether the set has no patterns.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl From<Vec<HostPattern>> for HostSet {
    fn from(patterns: Vec<HostPattern>) -> Self {
        Self(patterns.into_iter().map(|pattern| (pattern, ())).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::parse_host;

    #[test]
    fn selects_most_specific_pattern() {
        let patterns = ["Example.com.", "*.api.example.com", "*.only.test", "10.0.0.1"];
        let map: HostMap<&str> = patterns.iter().map(|text| (text.parse().unwrap(), *text)).collect();
        for (name, expected) in [
            ("example.com", Some("Example.com.")),
            ("api.example.com", Some("Example.com.")),
            ("a.b.api.example.com", Some("*.api.example.com")),
            ("x.only.test", Some("*.only.test")),
            ("only.test", None),
            ("notexample.com", None),
            ("example.com.evil.test", None),
            ("[::ffff:10.0.0.1]", Some("10.0.0.1")),
        ] {
            assert_eq!(map.get(&parse_host(name)).copied(), expected, "{name}");
        }
    }

    #[test]
    fn rejects_misplaced_wildcards() {
        for text in ["*", "*.", "a.*.com", "*example.com", "*.10.0.0.1", ".example.com"] {
            assert!(text.parse::<HostPattern>().is_err(), "{text}");
        }
    }
}
