//! Service URLs, normalized so that they are safe to store, print and include in a model prompt.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::host::{Host, HostPort, HttpOrigin};

const MAX_URL_BYTES: usize = 256;

/// An origin and a path in printable ASCII, without spaces, quotes, angle brackets, a query or credentials.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ServiceUrl {
    origin: HttpOrigin,
    path: String,
}

impl ServiceUrl {
    /// Returns the scheme, host and port.
    pub fn origin(&self) -> &HttpOrigin {
        &self.origin
    }

    /// Returns the host.
    pub fn host(&self) -> &Host {
        self.origin.host()
    }

    /// Returns the percent-encoded path.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Returns the prefixes of `path` that end at a segment boundary, longest first. An entry at any of them covers the
    /// request.
    ///
    /// Returns nothing if a server might resolve `path` to another path, as with `/search/../images`.
    pub fn list_path_prefixes(path: &str) -> impl Iterator<Item = &str> {
        let decoded = percent_encoding::percent_decode_str(path).collect::<Vec<u8>>();
        let has_traversal = decoded.split(|byte| b"/\\;".contains(byte)).any(|segment| segment == b"..");
        let max_length = if has_traversal { 0 } else { path.len().min(MAX_URL_BYTES) };
        let bytes = path.as_bytes();
        let ends =
            (1..=max_length).rev().filter(|&end| bytes[end - 1] == b'/' || matches!(bytes.get(end), None | Some(b'/')));
        ends.map(|end| &path[..end])
    }
}

/// The reason that text is not a [`ServiceUrl`]. The message never includes the URL, which may contain an API key.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ServiceUrlError {
    /// The text is not an HTTP or HTTPS URL.
    #[error("expected a URL like https://api.example.com/search")]
    Invalid,
    /// The URL contains a user name or a password.
    #[error("the URL holds a user or a password, and agents can read the catalog")]
    HasCredentials,
    /// The URL exceeds the length limit.
    #[error("the URL is longer than {MAX_URL_BYTES} characters")]
    TooLong,
}

impl FromStr for ServiceUrl {
    type Err = ServiceUrlError;

    /// Parses `text` and discards its query, which does not affect matching and may contain an API key.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = url::Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or(ServiceUrlError::Invalid)?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(ServiceUrlError::HasCredentials);
        }
        let host = url.host_str().and_then(|host| host.parse().ok()).ok_or(ServiceUrlError::Invalid)?;
        let endpoint = HostPort { host, port: url.port_or_known_default().ok_or(ServiceUrlError::Invalid)? };
        let origin = HttpOrigin { endpoint, is_tls: url.scheme() == "https" };
        if origin.to_string().len() + url.path().len() > MAX_URL_BYTES {
            return Err(ServiceUrlError::TooLong);
        }
        Ok(Self { origin, path: url.path().to_owned() })
    }
}

impl TryFrom<String> for ServiceUrl {
    type Error = ServiceUrlError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<ServiceUrl> for String {
    fn from(url: ServiceUrl) -> Self {
        url.to_string()
    }
}

impl fmt::Display for ServiceUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.origin, self.path)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sentinel_test_util::build_proptest_config;

    use super::*;

    #[test]
    fn normalizes_url_and_rejects_credentials() {
        let normalize = |text: &str| text.parse::<ServiceUrl>().ok().map(String::from);
        assert_eq!(normalize(" HTTPS://A.Test.:443/x/../Y?key=1#z").unwrap(), "https://a.test/Y");
        assert_eq!(normalize("http://[::1]:81").unwrap(), "http://[::1]:81/");
        let long_url = format!("https://a.test/{}", "x".repeat(250));
        for text in
            ["", "a.test/x", "javascript:alert(1)", "ftp://a.test", "https://u:p@a.test", "https://*", &long_url]
        {
            assert_eq!(normalize(text), None, "{text}");
        }
    }

    #[test]
    fn prefixes_end_at_segment_boundaries() {
        let list_prefixes = |path| ServiceUrl::list_path_prefixes(path).collect::<Vec<_>>().join(" ");
        assert_eq!(list_prefixes("/v1/search"), "/v1/search /v1/ /v1 /");
        assert_eq!(list_prefixes("/é/"), "/é/ /é /");
        for path in ["", "/a/../b", "/a/%2E%2e/b", "/a/..%2fb", "/a/..;/b", "/a/..\\b"] {
            assert_eq!(list_prefixes(path), "", "{path}");
        }
        assert!(ServiceUrl::list_path_prefixes(&"/".repeat(60_000)).count() <= MAX_URL_BYTES);
    }

    proptest! {
        #![proptest_config(build_proptest_config(1024))]

        #[test]
        fn accepted_url_is_printable_and_round_trips(path in "(?s)([ -~]|/|\\.|%2e|.){0,24}") {
            if let Ok(url) = format!("https://a.test/{path}").parse::<ServiceUrl>() {
                let text = url.to_string();
                prop_assert!(text.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"<>`?#".contains(&byte)));
                prop_assert_eq!(text.parse(), Ok(url));
            }
        }
    }
}
