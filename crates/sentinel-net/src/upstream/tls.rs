//! The TLS handshake with an origin.

use std::{io, sync::Arc};

use rustls::{CertificateError, Error, pki_types::CertificateDer};
use sentinel_core::host::Host;
use tokio_rustls::TlsConnector;

use super::{UpstreamError, dial::DialedConnection};
use crate::transport::{
    AsyncIo, MAX_WRITE_BYTES, ReadAheadIo, roots,
    tls::{ALPN_H2, ALPN_HTTP_11, to_server_name},
};

/// Verifies origins against the system's roots and the policy's extra roots.
pub(super) struct UpstreamTlsConnector(TlsConnector);

impl UpstreamTlsConnector {
    pub(super) fn new(extra_roots: &[CertificateDer<'static>]) -> Self {
        Self(Arc::new(roots::build_client_config(extra_roots)).into())
    }

    /// Performs the handshake with `host` over `io`. ALPN offers HTTP/1.1, and with `offer_http2` also HTTP/2.
    pub(super) async fn connect(
        &self,
        host: &Host,
        io: impl AsyncIo,
        offer_http2: bool,
    ) -> Result<DialedConnection, UpstreamError> {
        let server_name = to_server_name(host).map_err(|error| UpstreamError::Tls(error.to_string()))?;
        let protocols = if offer_http2 { vec![ALPN_H2.into(), ALPN_HTTP_11.into()] } else { vec![ALPN_HTTP_11.into()] };
        let mut stream = self.0.with_alpn(protocols).connect(server_name, io).await.map_err(convert_handshake_error)?;
        stream.get_mut().1.set_buffer_limit(Some(MAX_WRITE_BYTES));
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(ALPN_H2);
        Ok(DialedConnection { io: Box::new(ReadAheadIo::new(stream)), is_http2, parent_headers: None })
    }
}

fn convert_handshake_error(error: io::Error) -> UpstreamError {
    UpstreamError::Tls(match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
            "its certificate is from an unknown CA, which the owner can list in network.extra_roots".into()
        }
        _ => error.to_string(),
    })
}
