//! The client side of a parent proxy. If the parent fails, the request fails, without a direct fallback.

use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{PROXY_AUTHORIZATION, VIA},
};
use sentinel_core::{host::HostPort, policy::ParentProxy};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{UpstreamError, UpstreamSocket};
use crate::transport::{MAX_HEAD_BYTES, MAX_HEADERS, ReadAheadIo, encode_headers};

const INITIAL_RESPONSE_CAPACITY: usize = 1024;

/// Returns the headers that each request to `parent` has: its credentials, and `via_header`.
pub(super) fn build_headers(parent: &ParentProxy, via_header: &str) -> HeaderMap {
    let to_value = |text| HeaderValue::from_str(text).expect("base64 and hex are valid in a header value");
    let mut headers = HeaderMap::new();
    if let Some(credentials) = &parent.credentials {
        headers.insert(PROXY_AUTHORIZATION, to_value(credentials.expose()));
    }
    headers.insert(VIA, to_value(via_header));
    headers
}

/// Sends a CONNECT for `endpoint`, with `headers`, to the parent proxy on `socket`, and returns the tunnel.
pub(super) async fn open_tunnel(
    mut socket: UpstreamSocket,
    endpoint: &HostPort,
    headers: &HeaderMap,
) -> Result<ReadAheadIo<UpstreamSocket>, UpstreamError> {
    let convert_error = |error: std::io::Error| UpstreamError::ParentProxy(format!("closed the connection ({error})"));
    let mut request = format!("CONNECT {endpoint} HTTP/1.1\r\nHost: {endpoint}\r\n").into_bytes();
    request.extend(encode_headers(headers));
    socket.write_all(&request).await.map_err(convert_error)?;

    let mut response = Vec::with_capacity(INITIAL_RESPONSE_CAPACITY);
    let (status, head_length) = loop {
        if socket.read_buf(&mut response).await.map_err(convert_error)? == 0 {
            return Err(UpstreamError::ParentProxy("closed the connection without a response".into()));
        }
        let mut header_buffer = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Response::new(&mut header_buffer);
        match head.parse(&response) {
            Ok(httparse::Status::Complete(length)) => break (head.code.unwrap_or_default(), length),
            Ok(httparse::Status::Partial) if response.len() < MAX_HEAD_BYTES => {}
            _ => return Err(UpstreamError::ParentProxy("sent a response that is not HTTP".into())),
        }
    };
    if !(200..300).contains(&status) {
        return Err(build_status_error(status));
    }

    let mut tunnel = ReadAheadIo::new(socket);
    tunnel.prepend_bytes(&response[head_length..]);
    Ok(tunnel)
}

/// Returns the error for a request that the parent proxy rejected with `status`.
pub(super) fn build_status_error(status: u16) -> UpstreamError {
    UpstreamError::ParentProxy(match StatusCode::from_u16(status) {
        Ok(StatusCode::PROXY_AUTHENTICATION_REQUIRED) => "refused sentinel's credentials (407)".into(),
        Ok(StatusCode::LOOP_DETECTED) => "leads back to this proxy, in a loop (508)".into(),
        _ => format!("refused the connection ({status})"),
    })
}
