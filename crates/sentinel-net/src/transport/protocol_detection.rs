//! Detects a client's protocol from its first bytes, without consuming them.

use std::time::Duration;

use rustls::server::Acceptor;
use sentinel_core::host::Host;
use tokio::io::AsyncReadExt;

use crate::transport::{AsyncIo, ReadAheadIo};

/// In TLS and HTTP the client sends first. A client that is silent for this long is waiting for a server greeting.
const DETECTION_TIMEOUT: Duration = Duration::from_secs(10);
/// The most bytes examined, which is enough for the first line of any non-HTTP text protocol.
const MAX_PREFIX_BYTES: usize = 1024;

const CLIENT_HELLO_CAPACITY_BYTES: usize = 4096;
const TLS_HANDSHAKE_RECORD: u8 = 0x16;

/// The result of protocol detection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DetectedProtocol {
    /// The client closed the connection.
    Closed,
    /// The client sent too few bytes before the timeout.
    TimedOut,
    /// A TLS handshake.
    Tls,
    /// An HTTP/1 request, or bytes that a lenient server might accept as one.
    Http1,
    /// The HTTP/2 connection preface.
    Http2,
    /// Neither TLS nor HTTP.
    Other,
}

/// Reads from `io` until the protocol is known, then restores the bytes so that they can be read again.
pub async fn detect_protocol(io: &mut ReadAheadIo<impl AsyncIo>) -> DetectedProtocol {
    let mut prefix = Vec::with_capacity(MAX_PREFIX_BYTES);
    let detection = async {
        loop {
            if !matches!(io.read_buf(&mut prefix).await, Ok(1..)) {
                return DetectedProtocol::Closed;
            }
            match classify_prefix(&prefix) {
                Some(protocol) => return protocol,
                // HTTP has not been ruled out, so the connection is inspected as HTTP.
                None if prefix.len() >= MAX_PREFIX_BYTES => return DetectedProtocol::Http1,
                None => {}
            }
        }
    };
    let protocol = tokio::time::timeout(DETECTION_TIMEOUT, detection).await.unwrap_or(DetectedProtocol::TimedOut);
    io.prepend_bytes(&prefix);
    protocol
}

/// Returns the protocol that starts with `prefix`, or `None` if more bytes are needed. Anything that a lenient server
/// would accept as a request counts as HTTP.
pub fn classify_prefix(prefix: &[u8]) -> Option<DetectedProtocol> {
    if prefix.first() == Some(&TLS_HANDSHAKE_RECORD) {
        return Some(DetectedProtocol::Tls);
    }
    let line = prefix.trim_ascii_start();
    let (method, rest) =
        line.split_at(line.iter().position(|byte| !byte.is_ascii_alphabetic() && !b"-_".contains(byte))?);
    let space_count = rest.iter().position(|byte| !b" \t".contains(byte))?;
    let line = rest.split_inclusive(|byte| *byte == b'\n').next().unwrap_or_default();
    Some(match (method, rest[space_count]) {
        _ if method.is_empty() || space_count == 0 => DetectedProtocol::Other,
        (b"PRI", b'*') => DetectedProtocol::Http2,
        (_, b'/' | b'*') => DetectedProtocol::Http1,
        _ if line.windows(5).any(|window| window.eq_ignore_ascii_case(b"HTTP/")) => DetectedProtocol::Http1,
        _ if line.ends_with(b"\n") => DetectedProtocol::Other,
        _ => return None,
    })
}

/// Returns the SNI host of the TLS ClientHello on `io`, and restores the bytes of a valid hello. rustls limits the size
/// of the hello.
pub async fn peek_server_name(io: &mut ReadAheadIo<impl AsyncIo>) -> Option<Host> {
    let mut acceptor = Acceptor::default();
    let mut received = Vec::with_capacity(CLIENT_HELLO_CAPACITY_BYTES);
    let mut consumed_bytes = 0;
    let hello = loop {
        if consumed_bytes == received.len() {
            let Ok(1..) = io.read_buf(&mut received).await else { return None };
        }
        consumed_bytes += acceptor.read_tls(&mut &received[consumed_bytes..]).ok()?;
        if let Some(hello) = acceptor.accept().ok()? {
            break hello;
        }
    };
    io.prepend_bytes(&received);
    hello.client_hello().server_name()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partial_prefix_is_undecided_or_correct() {
        let cases: [(&[u8], DetectedProtocol); 12] = [
            (b"GET x HTTP/1.1\r\n", DetectedProtocol::Http1),
            (b"\x16\x03\x01", DetectedProtocol::Tls),
            (b"GET / HTTP/1.1\r\n", DetectedProtocol::Http1),
            (b"\r\nM-SEARCH  * HTTP/1.1\r\n", DetectedProtocol::Http1),
            (b"get\tHTTP://a/ HTTP/1.1\r\n", DetectedProtocol::Http1),
            (b"CONNECT a:1 HTTP/1.1\r\n", DetectedProtocol::Http1),
            (b"PRI * HTTP/2.0\r\n", DetectedProtocol::Http2),
            (b"SSH-2.0-OpenSSH\r\n", DetectedProtocol::Other),
            (b"PING\r\n", DetectedProtocol::Other),
            (b"get hat\r\n", DetectedProtocol::Other),
            (b"*1\r\n", DetectedProtocol::Other),
            (b"\0\0\0\x08\x04\xd2\x16\x2f", DetectedProtocol::Other),
        ];
        for (bytes, expected) in cases {
            assert_eq!(classify_prefix(bytes), Some(expected), "{}", bytes.escape_ascii());
            assert!(
                (0..bytes.len()).all(|end| classify_prefix(&bytes[..end]).is_none_or(|protocol| protocol == expected))
            );
        }
    }
}
