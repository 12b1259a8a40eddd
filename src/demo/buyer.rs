//! A buyer with an ephemeral key and no spending limit, which signs the first offer of any challenge.

use std::{net::SocketAddr, sync::Arc};

use anyhow::Result;
use base64::prelude::*;
use bytes::Bytes;
use http::{
    Request, Response, StatusCode,
    header::{HOST, PROXY_AUTHORIZATION},
};
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use rustls::{ClientConfig, RootCertStore, pki_types::CertificateDer};
use sentinel_core::{
    asset::{parse_evm_address, parse_evm_chain_id, to_caip2},
    money::parse_atomic_amount,
    payment::{
        evm::EvmSigner,
        headers::{PAYMENT_REQUIRED, PAYMENT_SIGNATURE},
        signing::{DEFAULT_VALIDITY_SECONDS, EvmTransfer},
    },
};
use sentinel_net::transport::{AsyncIo, BoxError, tls};
use sentinel_util::random;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::encode_json_header;

/// Generates a random signing key.
pub fn generate_ephemeral_key() -> EvmSigner {
    std::iter::repeat_with(random::generate_bytes).find_map(EvmSigner::new).expect("the iterator is infinite")
}

/// Signs an x402 v2 payment of `offer` with a new nonce. Returns `None` if the offer is incomplete or unsupported.
pub fn sign_offer(key: &EvmSigner, offer: &Value) -> Option<Value> {
    if offer["scheme"] != "exact" {
        return None;
    }
    let transfer = EvmTransfer {
        key,
        chain_id: parse_evm_chain_id(to_caip2(offer["network"].as_str()?))?,
        token: parse_evm_address(offer["asset"].as_str()?)?,
        payee: parse_evm_address(offer["payTo"].as_str()?)?,
        amount: parse_atomic_amount(offer["amount"].as_str().or(offer["maxAmountRequired"].as_str())?).ok()?,
    };
    let timeout_seconds = offer["maxTimeoutSeconds"].as_i64().unwrap_or(DEFAULT_VALIDITY_SECONDS.cast_signed());
    let deadline = Timestamp::now().as_second().checked_add(timeout_seconds)?.try_into().ok()?;
    let nonce = random::generate_bytes().into();
    let extra = &offer["extra"];
    let payload = match extra["assetTransferMethod"].as_str() {
        None | Some("eip3009") => {
            let domain = transfer.build_token_domain(extra["name"].as_str()?, extra["version"].as_str()?);
            transfer.sign_authorization(&domain, 0..deadline, nonce).into_payload("authorization")
        }
        Some("permit2") => transfer.sign_permit2(None, deadline, nonce).into_payload("permit2Authorization"),
        Some(_) => return None,
    };
    Some(json!({ "x402Version": 2, "accepted": offer, "payload": payload }))
}

/// An HTTPS client that connects through a proxy and pays every challenge.
pub struct DemoBuyer {
    key: EvmSigner,
    proxy_address: SocketAddr,
    tls_connector: TlsConnector,
    /// The `name:token` credentials, for a proxy whose policy lists agents.
    pub credentials: Option<String>,
}

impl DemoBuyer {
    /// Creates a buyer that uses the proxy at `proxy_address` and trusts only `proxy_ca`.
    pub fn new(proxy_address: SocketAddr, proxy_ca: &[CertificateDer<'static>]) -> Result<Self, BoxError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(proxy_ca.iter().cloned());
        let config = ClientConfig::builder_with_provider(tls::get_crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self {
            key: generate_ephemeral_key(),
            proxy_address,
            credentials: None,
            tls_connector: Arc::new(config).into(),
        })
    }

    /// Requests `path` from `host` over HTTPS, pays if the seller requires it, and returns the final response.
    pub async fn fetch_with_payment(&self, host: &str, path: &str) -> Result<Response<Bytes>, BoxError> {
        let mut sender = self.open_tunnel(host).await?;
        let response = send_get(&mut sender, host, path, None).await?;
        let challenge = match response.headers().get(PAYMENT_REQUIRED) {
            Some(challenge) if response.status() == StatusCode::PAYMENT_REQUIRED => challenge,
            _ => return Ok(response),
        };
        let challenge: Value = serde_json::from_slice(&BASE64_STANDARD.decode(challenge)?)?;
        let payment = sign_offer(&self.key, &challenge["accepts"][0]).ok_or("the offer cannot be signed")?;
        send_get(&mut sender, host, path, Some(encode_json_header(&payment))).await
    }

    /// Opens a TLS connection to `host` through a CONNECT tunnel.
    async fn open_tunnel(&self, host: &str) -> Result<SendRequest<Empty<Bytes>>, BoxError> {
        let mut proxy_sender = handshake_http1(TcpStream::connect(self.proxy_address).await?).await?;
        let mut request = Request::connect(format!("{host}:443"));
        if let Some(credentials) = &self.credentials {
            request = request.header(PROXY_AUTHORIZATION, format!("Basic {}", BASE64_STANDARD.encode(credentials)));
        }
        let response = proxy_sender.send_request(request.body(Empty::new())?).await?;
        let tunnel = TokioIo::new(hyper::upgrade::on(response).await?);
        Ok(handshake_http1(self.tls_connector.connect(host.to_owned().try_into()?, tunnel).await?).await?)
    }
}

async fn send_get(
    sender: &mut SendRequest<Empty<Bytes>>,
    host: &str,
    path: &str,
    payment_header: Option<String>,
) -> Result<Response<Bytes>, BoxError> {
    let mut request = Request::get(path).header(HOST, host);
    if let Some(payment_header) = payment_header {
        request = request.header(PAYMENT_SIGNATURE, payment_header);
    }
    sender.ready().await?;
    let (head, body) = sender.send_request(request.body(Empty::new())?).await?.into_parts();
    Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
}

async fn handshake_http1(io: impl AsyncIo) -> hyper::Result<SendRequest<Empty<Bytes>>> {
    let (sender, connection) = handshake(TokioIo::new(io)).await?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}
