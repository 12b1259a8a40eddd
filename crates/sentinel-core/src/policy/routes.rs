//! The `[[routes]]` tables: groups of endpoints that the owner declares interchangeable, and what may be forwarded
//! between them.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    path::PathBuf,
};

use http::{HeaderName, HeaderValue, header::AUTHORIZATION};
use percent_encoding::percent_decode_str;
use sentinel_util::text::quote_untrusted;
use serde::Deserialize;
use toml::Value;

use super::{PolicyDuration, SecretString, SecretUrl};
use crate::{host::HttpOrigin, payment::headers::find_payment_header};

const MAX_ENDPOINTS: usize = 32;

/// Headers that control framing or routing, and therefore cannot carry a credential.
const FRAMING_HEADERS: [&str; 7] =
    ["host", "content-length", "transfer-encoding", "connection", "upgrade", "te", "expect"];

/// All routes of the policy, indexed by origin.
#[derive(Debug, Default, Deserialize)]
#[serde(try_from = "Vec<FallbackRoute>")]
pub struct RouteTable {
    /// The routes in policy order.
    pub groups: Vec<FallbackRoute>,
    /// The route index and endpoint index of each origin's endpoints, longest path first.
    endpoints_by_origin: HashMap<HttpOrigin, Vec<(usize, usize)>>,
}

/// A group of endpoints that serve the same API.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FallbackRoute {
    /// The unique name of the route.
    pub name: String,
    /// The endpoints in policy order.
    pub endpoints: Vec<RouteEndpoint>,
    /// Whether a request that may have had an effect at one endpoint may be sent to the next.
    #[serde(default)]
    pub safe_to_replay: bool,
    /// The timeout of an unpaid request at one endpoint while another endpoint remains to be tried.
    #[serde(default = "default_timeout")]
    pub timeout: PolicyDuration,
    /// The headers, query parameters and body fields that are not secret and are sent to every endpoint.
    #[serde(default)]
    pub share: Vec<String>,
    /// The query parameters that are sent only to the requested endpoint.
    #[serde(default)]
    pub withhold: Vec<String>,
}

fn default_timeout() -> PolicyDuration {
    PolicyDuration::from_secs(10)
}

/// One endpoint of a route.
#[derive(Debug, Deserialize)]
#[serde(try_from = "Value")]
pub struct RouteEndpoint {
    /// The scheme, host and port.
    pub origin: HttpOrigin,
    /// The base path, without a trailing slash.
    pub path: String,
    /// The header that carries `secret`.
    pub header: HeaderName,
    /// The endpoint's credential. Secret resolution fills it from `secret_env` or `secret_file`.
    pub secret: Option<SecretString>,
    /// The environment variable that contains the credential.
    pub secret_env: Option<String>,
    /// The file that contains the credential.
    pub secret_file: Option<PathBuf>,
}

/// The route and endpoint that a request matches.
#[derive(Clone, Copy)]
pub struct RouteMatch<'a> {
    /// The matching route.
    pub route: &'a FallbackRoute,
    /// The index of the requested endpoint in `route.endpoints`.
    pub endpoint_index: usize,
    /// The part of the request path after the endpoint's base path.
    pub path_suffix: &'a str,
}

impl RouteTable {
    /// Returns whether any route has an endpoint at `origin`.
    pub fn has_origin(&self, origin: &HttpOrigin) -> bool {
        self.endpoints_by_origin.contains_key(origin)
    }

    /// Returns the endpoint at `origin` with the longest base path that contains `path`. Returns `None` if there is
    /// none, or if the rest of `path` contains a traversal.
    pub fn match_request<'a>(&'a self, origin: &HttpOrigin, path: &'a str) -> Option<RouteMatch<'a>> {
        let route_match = self.endpoints_by_origin.get(origin)?.iter().find_map(|&(route_index, endpoint_index)| {
            let route = &self.groups[route_index];
            Some(RouteMatch {
                route,
                endpoint_index,
                path_suffix: route.endpoints[endpoint_index].strip_path_prefix(path)?,
            })
        });
        route_match.filter(|route_match| !has_path_traversal(route_match.path_suffix))
    }
}

/// Returns whether `path_suffix` could escape the base path, which would send the endpoint's credential to another
/// resource.
fn has_path_traversal(path_suffix: &str) -> bool {
    let decoded_once = percent_decode_str(path_suffix).decode_utf8_lossy();
    let decoded_twice = percent_decode_str(&decoded_once).decode_utf8_lossy();
    decoded_twice.split(['/', '\\']).any(|segment| segment.split(';').next().is_some_and(|name| name.trim() == ".."))
}

/// A route that fails validation.
#[derive(Debug, thiserror::Error)]
#[error("the route {} {violation}", quote_untrusted(name))]
pub struct InvalidRoute {
    name: String,
    violation: RouteViolation,
}

#[derive(Debug, thiserror::Error)]
enum RouteViolation {
    #[error("needs a name of up to 64 letters, digits, '.', '_' or '-'")]
    InvalidName,
    #[error("is defined twice")]
    DuplicateName,
    #[error("needs from 1 to {MAX_ENDPOINTS} endpoints")]
    EndpointCount,
    #[error("has a timeout of zero")]
    ZeroTimeout,
    #[error("cannot share {}; give each endpoint a secret of its own", quote_untrusted(.0))]
    UnshareableHeader(String),
    #[error("repeats an endpoint at {0} that a route already has")]
    DuplicateEndpoint(String),
}

impl TryFrom<Vec<FallbackRoute>> for RouteTable {
    type Error = InvalidRoute;

    fn try_from(groups: Vec<FallbackRoute>) -> Result<Self, InvalidRoute> {
        let mut endpoints_by_origin = HashMap::<_, Vec<_>>::new();
        let mut names = HashSet::new();
        let get_path =
            |&(route_index, endpoint_index): &(usize, usize)| &groups[route_index].endpoints[endpoint_index].path;

        for (route_index, route) in groups.iter().enumerate() {
            let build_error = |violation| InvalidRoute { name: route.name.clone(), violation };
            if !names.insert(&route.name) {
                return Err(build_error(RouteViolation::DuplicateName));
            }
            validate_route(route).map_err(build_error)?;

            for (endpoint_index, endpoint) in route.endpoints.iter().enumerate() {
                let locations = endpoints_by_origin.entry(endpoint.origin.clone()).or_default();
                if locations.iter().any(|location| *get_path(location) == endpoint.path) {
                    return Err(build_error(RouteViolation::DuplicateEndpoint(endpoint.origin.to_string())));
                }
                locations.push((route_index, endpoint_index));
            }
        }

        for locations in endpoints_by_origin.values_mut() {
            locations.sort_by_key(|location| Reverse(get_path(location).len()));
        }
        Ok(Self { groups, endpoints_by_origin })
    }
}

/// Checks the rules that do not depend on other routes.
fn validate_route(route: &FallbackRoute) -> Result<(), RouteViolation> {
    if route.name.parse::<super::AgentName>().is_err() {
        return Err(RouteViolation::InvalidName);
    }
    if !(1..=MAX_ENDPOINTS).contains(&route.endpoints.len()) {
        return Err(RouteViolation::EndpointCount);
    }
    if route.timeout.duration().is_zero() {
        return Err(RouteViolation::ZeroTimeout);
    }
    if let Some(name) = route.share.iter().find(|name| is_never_shared(name)) {
        return Err(RouteViolation::UnshareableHeader(name.clone()));
    }
    Ok(())
}

/// Returns whether `name` is a header that a route's `share` list must not contain.
fn is_never_shared(name: &str) -> bool {
    ["authorization", "cookie", "host"].iter().any(|header| header.eq_ignore_ascii_case(name))
}

/// The reason that an endpoint of a route is invalid. No message includes the URL or the secret.
#[derive(Debug, thiserror::Error)]
pub enum RouteEndpointError {
    /// The table cannot be deserialized. Holds the deserializer's message.
    #[error("{0}")]
    InvalidTable(String),
    /// The URL cannot be parsed.
    #[error("expected a URL like https://a.example/v1/")]
    InvalidUrl,
    /// The URL has a query or a password.
    #[error("an endpoint's URL has no query and no password; a credential goes in `secret`")]
    CredentialInUrl,
    /// `header` is set without a secret.
    #[error("`header` needs a secret, secret_env or secret_file")]
    MissingSecret,
    /// `header` is not a header name, or names a framing header.
    #[error("`header` is not the name of a header that can hold a credential")]
    InvalidHeaderName,
    /// The secret is not a valid header value.
    #[error("a secret must be one line of text")]
    InvalidSecret,
    /// The secret would be read as a payment.
    #[error("a secret cannot be a payment")]
    SecretIsPayment,
}

impl TryFrom<Value> for RouteEndpoint {
    type Error = RouteEndpointError;

    fn try_from(value: Value) -> Result<Self, RouteEndpointError> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct RawRouteEndpoint {
            url: String,
            header: Option<String>,
            secret: Option<SecretString>,
            secret_env: Option<String>,
            secret_file: Option<PathBuf>,
        }

        let table = if value.is_str() { toml::Table::from_iter([("url".into(), value)]).into() } else { value };
        let RawRouteEndpoint { url, header, secret, secret_env, secret_file } = table
            .try_into()
            .map_err(|error: toml::de::Error| RouteEndpointError::InvalidTable(error.message().to_owned()))?;
        let SecretUrl { origin, path_and_query, credentials } = url.parse().or(Err(RouteEndpointError::InvalidUrl))?;
        if credentials.is_some() || path_and_query.expose().contains('?') {
            return Err(RouteEndpointError::CredentialInUrl);
        }
        if header.is_some() && secret.is_none() && secret_env.is_none() && secret_file.is_none() {
            return Err(RouteEndpointError::MissingSecret);
        }

        let header = header
            .map_or(Ok(AUTHORIZATION), |name| name.parse())
            .ok()
            .filter(|name| !FRAMING_HEADERS.contains(&name.as_str()));
        let header = header.ok_or(RouteEndpointError::InvalidHeaderName)?;
        Ok(Self {
            origin,
            path: path_and_query.expose().trim_end_matches('/').into(),
            header,
            secret,
            secret_env,
            secret_file,
        })
    }
}

impl RouteEndpoint {
    /// Returns the part of `path` after this endpoint's base path, or `None` if `path` is not under it.
    pub fn strip_path_prefix<'a>(&self, path: &'a str) -> Option<&'a str> {
        path.strip_prefix(&self.path).filter(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    /// Returns the header value for `secret`, if one is set. Fails if it is not a valid header value, or if it is a
    /// payment: the header is added after the budget check, so a payment would bypass the budgets.
    pub fn build_credential_header(&self) -> Result<Option<HeaderValue>, RouteEndpointError> {
        let Some(secret) = &self.secret else { return Ok(None) };
        let mut value: HeaderValue = secret.expose().parse().or(Err(RouteEndpointError::InvalidSecret))?;
        value.set_sensitive(true);
        match find_payment_header(&[(self.header.clone(), value.clone())].into_iter().collect()) {
            Ok(None) => Ok(Some(value)),
            _ => Err(RouteEndpointError::SecretIsPayment),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{policy::Policy, testing::parse_policy};

    #[test]
    fn matches_longest_base_path_and_rejects_traversal() {
        let policy = parse_policy(
            "routes = [{ name = 'wide', endpoints = ['https://b.test', 'https://A.test:443/'] },
                       { name = 'v1', endpoints = [{ url = 'https://a.test/v1/', secret = 's' }] }]",
        );
        let parse_origin = |url: &str| url.parse::<SecretUrl>().unwrap().origin;
        let match_url = |url, path| {
            policy
                .routes
                .match_request(&parse_origin(url), path)
                .map(|route_match| (&*route_match.route.name, route_match.endpoint_index, route_match.path_suffix))
        };
        assert_eq!(match_url("https://a.test", "/v1/search"), Some(("v1", 0, "/search")));
        assert_eq!(match_url("https://a.test", "/v1"), Some(("v1", 0, "")));
        assert_eq!(match_url("https://a.test", "/v10/a..b"), Some(("wide", 1, "/v10/a..b")));
        for url in ["http://a.test", "https://a.test:444", "https://sub.a.test"] {
            assert_eq!(match_url(url, "/v1/search"), None);
        }
        for path in
            ["/v1/../admin", "/v1/%2e%2E/admin", "/v1/x%2f..%2f..", "/v1/..;/a", "/v1/..%5ca", "/v1/%252e%252e/"]
        {
            assert_eq!(match_url("https://a.test", path), None, "{path}");
        }
    }

    #[test]
    fn route_errors_omit_the_url() {
        for (route, expected) in [
            ("name = 'a b', endpoints = ['https://a.test/KEY']", "needs a name"),
            ("name = 'a', endpoints = []", "from 1 to 32"),
            ("name = 'a', endpoints = ['a.test/KEY']", "expected a URL"),
            ("name = 'a', endpoints = ['https://a.test/?k=KEY']", "no query"),
            ("name = 'a', endpoints = ['https://a.test/KEY', 'https://a.test/KEY/']", "repeats an endpoint"),
            ("name = 'a', endpoints = ['https://a.test'], share = ['Cookie']", "cannot share"),
            ("name = 'a', endpoints = [{ url = 'https://a.test', secrets = 'KEY' }]", "unknown field"),
        ] {
            let error = toml::from_str::<Policy>(&format!("routes = [{{ {route} }}]")).unwrap_err();
            assert!(error.message().contains(expected) && !error.message().contains("KEY"), "{error}");
        }
    }
}
