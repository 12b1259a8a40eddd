//! Access control for the admin port: `Host` and `Origin` validation, bearer authentication and security headers.
//!
//! Cookies are not used, because a browser sends them to every port of a host, including an agent's own web server.

use std::{str::FromStr, sync::Arc};

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{AUTHORIZATION, HOST, ORIGIN},
};
use jiff::Timestamp;
use sentinel_core::{
    host::{Host, HostError, HostPort, HttpOrigin},
    policy::SecretString,
};
use sentinel_util::text::quote_untrusted;

use crate::{AdminState, connections::ConnectionAuthFlag, error::AdminApiError, session};

/// The headers that are added to every response.
///
/// The CSP requires Trusted Types and forbids creating a Trusted Types policy, so the browser refuses to parse any
/// string as markup.
const SECURITY_HEADERS: [(&str, &str); 7] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; \
         form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
    ),
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
];

/// A host name, with an optional port, at which the admin port is exposed, for example through an ingress.
#[derive(Clone, Debug)]
pub struct AdminHostName {
    host: Host,
    port: Option<u16>,
}

impl FromStr for AdminHostName {
    type Err = HostError;

    fn from_str(text: &str) -> Result<Self, HostError> {
        let text = text.trim();
        match text.parse::<HostPort>() {
            Ok(HostPort { host, port }) => Ok(Self { host, port: Some(port) }),
            Err(_) => Ok(Self { host: text.parse()?, port: None }),
        }
    }
}

impl AdminHostName {
    /// Returns the endpoints at which this name may reach an admin server that listens on `listen_port`.
    pub(super) fn get_endpoints(&self, listen_port: u16) -> impl Iterator<Item = HostPort> {
        let ports = self.port.map_or_else(|| vec![80, 443, listen_port], |port| vec![port]);
        ports.into_iter().map(|port| HostPort { host: self.host.clone(), port })
    }
}

/// Middleware that rejects a request for an unknown host or from another site's page.
pub(crate) async fn require_known_host(
    State(admin): State<Arc<AdminState>>,
    request: Request,
    next: Next,
) -> Result<Response, AdminApiError> {
    validate_host_and_origin(&admin.host_names, request.headers())?;
    Ok(next.run(request).await)
}

fn validate_host_and_origin(host_names: &[AdminHostName], headers: &HeaderMap) -> Result<(), AdminApiError> {
    let decode_value = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
    let host_header = headers.get_all(HOST).iter().map(decode_value).collect::<Vec<_>>().join(", ");
    if !HostPort::parse(&host_header, Some(80)).is_ok_and(|target| is_known_host(host_names, &target.host)) {
        let message = format!(
            "{} is not a name of this admin port; its owner can add one with --admin-host",
            quote_untrusted(&host_header)
        );
        return Err(AdminApiError::new(StatusCode::MISDIRECTED_REQUEST, "unknown_host", message));
    }

    for origin in headers.get_all(ORIGIN).iter().map(decode_value) {
        if !is_dashboard_origin(host_names, &host_header, &origin) {
            let message = format!("a page from {} may not use this admin port", quote_untrusted(&origin));
            return Err(AdminApiError::new(StatusCode::FORBIDDEN, "foreign_origin", message));
        }
    }
    Ok(())
}

/// Returns whether `host` is an IP literal, `localhost` or one of `host_names`.
///
/// IP literals are always accepted, because DNS rebinding needs a name that the attacker controls.
fn is_known_host(host_names: &[AdminHostName], host: &Host) -> bool {
    matches!(host, Host::Ip(_)) || host.is_localhost() || host_names.iter().any(|name| name.host == *host)
}

/// Returns whether `origin` matches `host_header` or one of `host_names`. An ingress may rewrite the `Host` header.
fn is_dashboard_origin(host_names: &[AdminHostName], host_header: &str, origin: &str) -> bool {
    let Some((scheme @ ("http" | "https"), authority)) = origin.split_once("://") else { return false };
    let default_port = HttpOrigin::default_port(scheme == "https");
    let Ok(origin) = HostPort::parse(authority, Some(default_port)) else { return false };
    host_names.iter().any(|name| name.host == origin.host && name.port.unwrap_or(default_port) == origin.port)
        || HostPort::parse(host_header, Some(default_port)) == Ok(origin)
}

/// Middleware that requires the admin token or a valid session token.
pub(crate) async fn require_admin_auth(
    State(admin): State<Arc<AdminState>>,
    request: Request,
    next: Next,
) -> Result<Response, AdminApiError> {
    let bearer_token = parse_bearer_token(request.headers())?;
    let admin_token = load_admin_token(&admin)?;
    let is_authorized = admin_token.matches(bearer_token.as_bytes())
        || session::is_valid_session(&admin_token, bearer_token, Timestamp::now());
    if !is_authorized {
        return Err(AdminApiError::unauthorized("the token is neither this home's admin token nor a valid session"));
    }
    if let Some(auth_flag) = request.extensions().get::<ConnectionAuthFlag>() {
        auth_flag.mark_authenticated();
    }
    Ok(next.run(request).await)
}

pub(crate) fn parse_bearer_token(headers: &HeaderMap) -> Result<&str, AdminApiError> {
    match headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Ok(token.trim()),
        _ => Err(AdminApiError::unauthorized("send the admin token, as `Authorization: Bearer TOKEN`")),
    }
}

/// Reads the admin token. It is not cached, so that rotating it revokes the old one immediately.
pub(crate) fn load_admin_token(admin: &AdminState) -> Result<SecretString, AdminApiError> {
    // The cause contains a path, which must not be disclosed to an unauthenticated client.
    let message = "the admin token cannot be read from the home directory, so no request can be authenticated";
    admin
        .home
        .read_admin_token()
        .map_err(|_| AdminApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no_admin_token", message))
}

pub(crate) async fn add_security_headers(mut response: Response) -> Response {
    for (name, value) in SECURITY_HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accepts_only_known_hosts_and_origins() {
        let names = ["Spend.Corp.test", "sidecar:9000"].map(|name| name.parse().unwrap());
        for (host, origin, is_accepted) in [
            ("127.0.0.1:4317", None, true),
            ("[::1]:4317", Some("http://[::1]:4317"), true),
            ("LOCALHOST.:9999", Some("http://localhost:9999"), true),
            ("spend.corp.test", Some("https://spend.corp.test"), true),
            ("10.0.0.5:4317", Some("https://spend.corp.test"), true),
            ("sidecar:4317", Some("http://sidecar:9000"), true),
            ("rebound.test:4317", None, false),
            ("rebound.test:4317", Some("http://rebound.test:4317"), false),
            ("a.spend.corp.test", None, false),
            ("127.0.0.1.rebound.test", None, false),
            ("", None, false),
            ("127.0.0.1:4317", Some("http://127.0.0.1:3000"), false),
            ("127.0.0.1:4317", Some("https://spend.corp.test:8443"), false),
            ("127.0.0.1:4317", Some("null"), false),
        ] {
            let header_values = [(HOST, Some(host)), (ORIGIN, origin)];
            let headers =
                header_values.into_iter().filter_map(|(name, value)| Some((name, value?.parse().unwrap()))).collect();
            assert_eq!(validate_host_and_origin(&names, &headers).is_ok(), is_accepted, "{host} {origin:?}");
        }
    }
}
