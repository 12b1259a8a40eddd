//! Decides which parts of a request may be sent to a fallback endpoint, and which parts of its response may be
//! returned.
//!
//! A credential can have any name, so only allowlisted headers are forwarded. A query parameter or body field cannot be
//! removed without changing the request's meaning, so a possible secret in one prevents failover.

use std::collections::HashMap;

use http::{
    HeaderMap, HeaderName,
    header::{IF_NONE_MATCH, LOCATION},
    request::Parts,
};
use serde::de::IgnoredAny;
use url::{Position, Url, form_urlencoded};

use crate::policy::{FallbackRoute, RouteEndpoint};

const FORWARDED_HEADER_PREFIXES: [&str; 2] = ["accept", "content-"];
const FORWARDED_HEADERS: [&str; 6] = ["cache-control", "idempotency-key", "prefer", "te", "trailer", "user-agent"];
/// Request headers that refer to state on one server.
const ORIGIN_BOUND_REQUEST_HEADERS: [&str; 6] =
    ["mcp-session-id", "if-match", "if-unmodified-since", "if-range", "range", "content-range"];

/// Response headers that the client would associate with the requested host.
const ORIGIN_BOUND_RESPONSE_HEADERS: [&str; 6] =
    ["set-cookie", "set-cookie2", "alt-svc", "strict-transport-security", "clear-site-data", "mcp-session-id"];

/// Suffixes of parameter and field names that indicate a secret.
const SECRET_NAME_SUFFIXES: [&str; 16] = [
    "key",
    "token",
    "secret",
    "password",
    "passwd",
    "pwd",
    "signature",
    "sig",
    "auth",
    "authorization",
    "credential",
    "credentials",
    "session",
    "sessionid",
    "jwt",
    "appid",
];

const MULTIPART_NAME_PREFIX: &[u8] = b"name=";
const MAX_MULTIPART_NAME_BYTES: usize = 256;

fn contains_ignore_case(list: &[String], name: &str) -> bool {
    list.iter().any(|listed| listed.eq_ignore_ascii_case(name))
}

/// Returns whether the request header `name` may be sent to a fallback endpoint of `route`.
pub fn is_forwardable_request_header(route: &FallbackRoute, name: &HeaderName) -> bool {
    let name = name.as_str();
    let is_allowlisted =
        FORWARDED_HEADERS.contains(&name) || FORWARDED_HEADER_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    is_allowlisted || contains_ignore_case(&route.share, name)
}

/// Returns whether the request `head` depends on state at its origin, and so would have another meaning at a fallback
/// endpoint.
pub fn is_origin_bound(head: &Parts) -> bool {
    let is_conditional_write = !head.method.is_safe() && head.headers.contains_key(IF_NONE_MATCH);
    is_conditional_write || ORIGIN_BOUND_REQUEST_HEADERS.iter().any(|name| head.headers.contains_key(*name))
}

/// Returns whether the header `name` of a fallback endpoint's response may be returned to the client.
pub fn is_forwardable_response_header(name: &HeaderName) -> bool {
    !ORIGIN_BOUND_RESPONSE_HEADERS.contains(&name.as_str())
}

/// Rewrites the `Location` header of a response from `fallback` to a request for `path`.
///
/// A client follows a redirect with its credentials for the `requested` endpoint. A location under `fallback` is
/// therefore mapped to `requested`, and any other moves to `sentinel-location`, which clients do not follow.
pub fn rewrite_location_header(
    headers: &mut HeaderMap,
    fallback: &RouteEndpoint,
    path: &str,
    requested: &RouteEndpoint,
) {
    let Some(location) = headers.remove(LOCATION) else { return };
    let Ok(base) = Url::parse(&format!("{}{path}", fallback.origin)) else { return };
    let Some(url) = location.to_str().ok().and_then(|location| base.join(location).ok()) else { return };
    let path_suffix = if url.origin() == base.origin() { fallback.strip_path_prefix(url.path()) } else { None };
    let (name, url) = match path_suffix {
        Some(rest) => {
            (LOCATION, format!("{}{}{rest}{}", requested.origin, requested.path, &url[Position::AfterPath..]))
        }
        None => (HeaderName::from_static("sentinel-location"), url.into()),
    };
    if let Ok(value) = url.parse() {
        headers.insert(name, value);
    }
}

/// Returns `query` without the parameters in `route.withhold`, or `None` if none remains. The encoding of the rest is
/// preserved.
pub fn strip_withheld_parameters(route: &FallbackRoute, query: Option<&str>) -> Option<String> {
    let is_withheld = |pair: &str| {
        form_urlencoded::parse(pair.as_bytes()).any(|(name, _)| contains_ignore_case(&route.withhold, &name))
    };
    let retained: Vec<_> = query?.split('&').filter(|pair| !is_withheld(pair)).collect();
    (!retained.is_empty()).then(|| retained.join("&"))
}

/// Returns the reason that `query` or `body` may contain a secret, without quoting either. `body` is the decoded body,
/// or `None` if decoding failed.
pub fn detect_possible_secret(
    route: &FallbackRoute,
    query: Option<&str>,
    content_type: &str,
    body: Option<&[u8]>,
) -> Option<String> {
    let Some(fields) = body.and_then(|body| parse_body_field_names(&content_type.to_ascii_lowercase(), body)) else {
        return Some("its body cannot be read".into());
    };
    let names = parse_form_field_names(query.unwrap_or_default().as_bytes()).into_iter().chain(fields);
    let suffix = names.filter(|name| !contains_ignore_case(&route.share, name)).find_map(|name| {
        let letters = name.chars().filter(char::is_ascii_alphabetic).collect::<String>().to_ascii_lowercase();
        SECRET_NAME_SUFFIXES.into_iter().find(|suffix| letters.ends_with(suffix))
    })?;
    Some(format!("a name in it ends in \"{suffix}\"; if that is not a secret, list it in the route's share"))
}

/// Returns the top-level field names of a JSON or form `body`. Returns `None` for invalid JSON, which a lenient server
/// might still accept.
fn parse_body_field_names(content_type: &str, body: &[u8]) -> Option<Vec<String>> {
    type JsonKeySet = HashMap<String, IgnoredAny>;
    if body.is_empty() || content_type.contains("json") || body.trim_ascii_start().starts_with(b"{") {
        let parse_json_stream = || serde_json::Deserializer::from_slice(body).into_iter().collect();
        let objects: Vec<JsonKeySet> = serde_json::from_slice(body).or_else(|_| parse_json_stream()).ok()?;
        return Some(objects.into_iter().flat_map(JsonKeySet::into_keys).collect());
    }
    if content_type.starts_with("multipart/") {
        let names = memchr::memmem::find_iter(body, MULTIPART_NAME_PREFIX).filter_map(|start| {
            let rest = &body[start + MULTIPART_NAME_PREFIX.len()..];
            let words = rest.get(..MAX_MULTIPART_NAME_BYTES).unwrap_or(rest).split(|byte| b"\";\r".contains(byte));
            words.map(String::from_utf8_lossy).find(|word| !word.is_empty()).map(String::from)
        });
        return Some(names.collect());
    }
    Some(if content_type.contains("urlencoded") { parse_form_field_names(body) } else { Vec::new() })
}

fn parse_form_field_names(form: &[u8]) -> Vec<String> {
    form_urlencoded::parse(form).map(|(name, _)| name.into_owned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::parse_policy;

    const ROUTE_POLICY: &str =
        "routes = [{ name = 'a', endpoints = ['https://a.test'], share = ['Token'], withhold = ['api_key'] }]";

    #[test]
    fn detects_secret_names_in_query_and_body() {
        let policy = parse_policy(ROUTE_POLICY);
        let detect = |query, content_type, body: &str| {
            detect_possible_secret(&policy.routes.groups[0], Some(query), content_type, Some(body.as_bytes()))
        };
        assert_eq!(detect("q=key&token=ETH&keyword=a", "", r#"{"max_tokens":1,"q":"a&key=b"}"#), None);
        assert_eq!(detect("", "text/plain", "Jane has the key=1"), None);
        for (query, content_type, body, expected) in [
            ("q=a&access%5FToken=1", "", "", "token"),
            ("", "", r#"{"q":"a","apiKey":"1"}"#, "key"),
            ("", "application/json", r#"[{},{"apiKey":"1"}]"#, "key"),
            ("", "application/x-ndjson", "{}\n{\"apiKey\":1}", "key"),
            ("", "application/json", "\u{feff}{}", "cannot be read"),
            ("", "application/x-www-form-urlencoded", "q=a&client_secret=1", "\"secret"),
            ("", "multipart/form-data", "--b\r\nContent-Disposition: form-data; name=\"key\"\r\n\r\n1", "key"),
            ("", "multipart/form-data", "--b\r\nContent-Disposition: form-data; name=api_key\r\n\r\n1", "key"),
        ] {
            assert!(detect(query, content_type, body).unwrap().contains(expected), "{query}{body}");
        }
    }

    #[test]
    fn strips_only_withheld_parameters() {
        let policy = parse_policy(ROUTE_POLICY);
        let strip_query = |query| strip_withheld_parameters(&policy.routes.groups[0], Some(query));
        assert_eq!(strip_query("b=%2f+&API%5Fkey=1&a").as_deref(), Some("b=%2f+&a"));
        assert_eq!(strip_query("api_key=1"), None);
    }
}
