//! The TLS settings shared by client and upstream connections.

use std::sync::{Arc, LazyLock};

use rustls::{
    crypto::{
        CryptoProvider,
        aws_lc_rs::{self, cipher_suite::TLS13_AES_128_GCM_SHA256, kx_group},
    },
    pki_types::ServerName,
};
use sentinel_core::host::Host;

/// The ALPN identifier of HTTP/2.
pub const ALPN_H2: &[u8] = b"h2";
pub(crate) const ALPN_HTTP_11: &[u8] = b"http/1.1";

/// Returns the shared provider, which prefers AES-128-GCM and hybrid post-quantum key exchange.
pub fn get_crypto_provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut provider = aws_lc_rs::default_provider();
        provider.cipher_suites.sort_by_key(|suite| *suite != TLS13_AES_128_GCM_SHA256);
        // The hybrid key share also works for plain X25519, so neither kind of server needs a second round trip.
        provider.kx_groups = vec![kx_group::X25519MLKEM768, kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
        Arc::new(provider)
    });
    PROVIDER.clone()
}

/// A host name is not valid as a TLS server name.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("TLS cannot be intercepted under this name, but the owner can list it in network.tunnel")]
pub struct InvalidServerName;

/// Converts `host` to a TLS server name. Fails for a label that starts or ends with a hyphen, which rustls neither
/// sends nor accepts.
pub fn to_server_name(host: &Host) -> Result<ServerName<'static>, InvalidServerName> {
    match host {
        Host::Name(name) => ServerName::try_from(name.to_string()).map_err(|_| InvalidServerName),
        Host::Ip(ip) => Ok((*ip).into()),
    }
}
