//! Headers that belong to one connection and must not be forwarded (RFC 9110, section 7.6.1).

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request,
    header::{CONNECTION, CONTENT_LENGTH, HOST, TE, TRANSFER_ENCODING, UPGRADE},
};
use sentinel_net::transport::copy_headers_except;

fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "keep-alive"
            | "proxy-connection"
            | "proxy-authorization"
            | "proxy-authenticate"
            | "te"
            | "transfer-encoding"
            | "upgrade"
    )
}

/// Returns whether the comma-separated values of the header `name` include `token`, ignoring case.
fn has_header_token(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    let mut items = headers.get_all(name).iter().flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    items.any(|item| item.trim_ascii().eq_ignore_ascii_case(token.as_bytes()))
}

/// Removes the hop-by-hop headers and those that `Connection` names, but keeps `TE: trailers`, which gRPC requires.
pub(super) fn strip_headers(headers: &mut HeaderMap) {
    if !headers.keys().any(is_hop_by_hop) {
        return;
    }
    let accepts_trailers = has_header_token(headers, TE, "trailers");
    let has_transfer_encoding = headers.contains_key(TRANSFER_ENCODING);
    *headers = copy_headers_except(headers, |name| match *name {
        // `Transfer-Encoding` overrides a length, and `Connection` cannot remove the length or the host.
        CONTENT_LENGTH => has_transfer_encoding,
        HOST => false,
        _ => is_hop_by_hop(name) || has_header_token(headers, CONNECTION, name.as_str()),
    });
    if accepts_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
}

/// Returns a copy of `headers` without the hop-by-hop ones.
pub(super) fn copy_end_to_end_headers(headers: &HeaderMap) -> HeaderMap {
    let mut copy = headers.clone();
    strip_headers(&mut copy);
    copy
}

/// Returns whether `headers` request or accept an upgrade to WebSocket, the only protocol that a client may switch to.
/// After `Upgrade: h2c`, for example, further requests would pass uninspected, so any other upgrade is dropped.
pub(super) fn is_websocket(headers: &HeaderMap) -> bool {
    has_header_token(headers, UPGRADE, "websocket")
}

/// Adds the hop-by-hop headers of a WebSocket handshake.
pub(super) fn set_websocket_headers(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// Returns whether `headers` declare a transfer coding other than `chunked`, which forwarding would lose.
pub(super) fn has_unsupported_transfer_coding(headers: &HeaderMap) -> bool {
    let is_supported = |value: &HeaderValue| {
        ["chunked", "identity"].iter().any(|coding| coding.as_bytes().eq_ignore_ascii_case(value.as_bytes()))
    };
    !headers.get_all(TRANSFER_ENCODING).iter().all(is_supported)
}

/// Returns whether `request` may be the last HTTP/1.1 request on its connection.
pub(super) fn may_end_connection<B>(request: &Request<B>) -> bool {
    let headers = request.headers();
    request.method() == Method::CONNECT
        || headers.contains_key(UPGRADE)
        || headers.contains_key(TRANSFER_ENCODING)
        || has_header_token(headers, CONNECTION, "close")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn preserves_order_of_end_to_end_headers() {
        let received = "connection:x-hop,host z:1 x-hop:2 host:h te:gzip,trailers proxy-authorization:s a:3 a:4";
        let pairs = received.split(' ').filter_map(|pair| pair.split_once(':'));
        let mut headers: HeaderMap =
            pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        strip_headers(&mut headers);
        assert_eq!(
            sentinel_net::transport::encode_headers(&headers),
            b"z: 1\r\nhost: h\r\na: 3\r\na: 4\r\nte: trailers\r\n\r\n"
        );
    }
}
