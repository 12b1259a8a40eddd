//! Connects to providers, using the owner's network settings or the proxy that the environment names.

use std::sync::Arc;

use hyper_util::client::proxy::matcher::Matcher;
use rustls::pki_types::CertificateDer;
use sentinel_core::{
    host::{HostPort, HttpOrigin},
    policy::{NetworkPolicy, ParentProxy, SecretString},
};
use sentinel_net::upstream::{AddressPolicy, ConnectionPool, UpstreamClient};

/// The network configuration for provider connections.
#[derive(Default)]
pub struct ProviderConnector {
    /// The policy's network settings.
    pub network: NetworkPolicy,
    /// The root certificates to trust in addition to the default ones.
    pub extra_roots: Vec<CertificateDer<'static>>,
}

/// The reason why no connection to a provider can be attempted.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ConnectorError {
    #[error("its URL is not valid")]
    InvalidUrl(#[from] http::uri::InvalidUri),
    #[error("the proxy that the environment names is not an http:// one")]
    UnsupportedProxy,
}

impl ProviderConnector {
    /// Creates a connection pool for `origin`. A server on loopback is always dialled directly.
    pub(super) fn create_pool(&self, origin: &HttpOrigin) -> Result<Arc<ConnectionPool>, ConnectorError> {
        // The proxy resolves and checks the name. Inside a run, every name resolves locally to loopback, and the
        // request must still go through the proxy.
        let (network, address_policy) = match get_proxy_from_env(origin)? {
            None => (self.network.clone(), AddressPolicy::Trusted),
            parent_proxy => {
                (NetworkPolicy { parent_proxy, ..NetworkPolicy::default() }, AddressPolicy::ResolvedByParent)
            }
        };
        Ok(UpstreamClient::new(network, &self.extra_roots, "1.1 sentinel").get_pool(origin, address_policy))
    }
}

/// Returns the proxy that the environment configures for `origin`, if any.
pub(crate) fn get_proxy_from_env(origin: &HttpOrigin) -> Result<Option<ParentProxy>, ConnectorError> {
    let target = format!("{}://{}", origin.scheme(), origin.authority()).parse()?;
    if origin.host().is_localhost() {
        return Ok(None);
    }
    let Some(proxy) = Matcher::from_env().intercept(&target) else {
        return Ok(None);
    };
    if proxy.uri().scheme_str() != Some("http") {
        return Err(ConnectorError::UnsupportedProxy);
    }
    let endpoint = proxy.uri().authority().and_then(|authority| HostPort::parse(authority.as_str(), Some(80)).ok());
    Ok(Some(ParentProxy {
        endpoint: endpoint.ok_or(ConnectorError::UnsupportedProxy)?,
        credentials: proxy.basic_auth().and_then(|value| value.to_str().ok()).map(SecretString::new),
    }))
}
