//! An HTTPS seller on loopback, which verifies each payment's signature and keeps its own total of what was signed.

use std::{
    collections::HashMap,
    convert::Infallible,
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use alloy_primitives::B256;
use anyhow::Result;
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::Full;
use hyper::{server::conn::http1::Builder, service::service_fn};
use hyper_util::rt::TokioIo;
use rustls::server::Acceptor;
use sentinel_core::{
    asset::AssetRegistry,
    money::Usd,
    payment::{
        headers::{PAYMENT_REQUIRED, PAYMENT_RESPONSE, PAYMENT_SIGNATURE},
        x402,
    },
};
use sentinel_net::{ca::CertificateAuthority, transport::BoxError};
use sentinel_run::doctor::ProbeOrigin;
use sentinel_util::sync::lock;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::LazyConfigAcceptor;

use super::{NETWORK, build_offer, encode_json_header};

/// A running demo seller.
pub struct DemoSeller {
    /// The address on which the seller listens.
    pub address: SocketAddr,
    /// The CA that issues the seller's certificate for any host name.
    pub ca: CertificateAuthority,
    /// The price of each path, in millionths of a dollar.
    prices: HashMap<&'static str, u64>,
    /// The amount of each valid payment, by fingerprint.
    signed_amounts: Mutex<HashMap<B256, Usd>>,
    /// The path of every request received.
    request_paths: Mutex<Vec<String>>,
}

impl DemoSeller {
    /// Starts a seller that charges `prices`, in millionths of a dollar by path, and responds 404 to other paths.
    pub async fn start(ca: CertificateAuthority, prices: &[(&'static str, u64)]) -> io::Result<Arc<Self>> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        let prices = prices.iter().copied().collect();
        let seller =
            Arc::new(Self { address, ca, prices, signed_amounts: Mutex::default(), request_paths: Mutex::default() });
        let server = seller.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(server.clone().serve_connection(stream));
            }
        });
        Ok(seller)
    }

    /// Returns the total of the distinct valid payments received.
    pub fn signed_total(&self) -> Usd {
        lock(&self.signed_amounts).values().fold(Usd::ZERO, |total, amount| total + *amount)
    }

    async fn serve_connection(self: Arc<Self>, stream: TcpStream) -> Result<(), BoxError> {
        let handshake = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let host = handshake.client_hello().server_name().ok_or("no server name")?.parse()?;
        let mut config = Arc::unwrap_or_clone(self.ca.get_server_config(&host)?);
        config.alpn_protocols.clear();
        let tls = handshake.into_stream(Arc::new(config)).await?;
        let service = service_fn(|request| std::future::ready(Ok::<_, Infallible>(self.handle_request(&request))));
        Ok(Builder::new().serve_connection(TokioIo::new(tls), service).await?)
    }

    fn handle_request<B>(&self, request: &Request<B>) -> Response<Full<Bytes>> {
        lock(&self.request_paths).push(request.uri().path().to_owned());
        let header = request.headers().get(PAYMENT_SIGNATURE);
        let payment =
            header.and_then(|header| x402::decode_header(header.as_bytes(), &AssetRegistry::default(), &[]).ok());
        let response = match (self.prices.get(request.uri().path()), payment) {
            (None, _) => Response::builder().status(StatusCode::NOT_FOUND),
            (Some(price), Some(payment))
                if payment.is_signature_verified && payment.terms.to_usd() == Usd::from_micros(*price) =>
            {
                lock(&self.signed_amounts).insert(payment.fingerprint, payment.terms.to_usd());
                let receipt = json!({ "success": true, "transaction": payment.fingerprint, "network": NETWORK });
                Response::builder().header(PAYMENT_RESPONSE, encode_json_header(&receipt))
            }
            (Some(price), _) => Response::builder().status(StatusCode::PAYMENT_REQUIRED).header(
                PAYMENT_REQUIRED,
                encode_json_header(&json!({ "x402Version": 2, "accepts": [build_offer(*price)] })),
            ),
        };
        response.body(Full::from("{}")).expect("base64 is a header value")
    }
}

impl ProbeOrigin for DemoSeller {
    fn port(&self) -> u16 {
        self.address.port()
    }

    fn has_received_request(&self, path_prefix: &str) -> bool {
        lock(&self.request_paths).iter().any(|path| path.starts_with(path_prefix))
    }
}
