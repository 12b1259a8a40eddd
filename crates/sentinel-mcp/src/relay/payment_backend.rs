//! Admits and settles payments, either in this process or, inside `sentinel run`, through that run's (outer) proxy.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use sentinel_core::payment::{
    challenge::{Challenge, MAX_OFFERS},
    responses::RpcResponse,
};
use sentinel_ledger::Principal;
use sentinel_proxy::{
    gate::{
        Permit, SentPayment,
        stdio::{McpCredential, McpPayment, McpToolTarget},
    },
    server::ProxyServer,
};
use sentinel_run::control::{
    ControlAdmissionResult, ControlRequest,
    client::{ControlClient, ControlConnection},
};
use serde::de::IgnoredAny;

use super::error::{RelayError, RelayFailure};

/// Where the relay's payments are admitted and settled.
pub enum PaymentBackend {
    /// This process's own proxy, with the principal that is charged.
    Local(Arc<ProxyServer>, Principal),
    /// The outer proxy of the enclosing run.
    Remote(ControlClient),
}

/// A payment that is reserved in the ledger, and that has not been sent.
pub(crate) enum AdmittedPayment {
    /// Dropping it voids the reservation.
    Local(Box<Permit<McpCredential>>),
    /// The outer proxy counts it as sent from the start.
    Remote { connection: ControlConnection, replacement_credential: Option<String> },
}

/// A payment that counts as sent. Dropping it without settling records that nothing was delivered.
pub(crate) enum PaymentHandle {
    Local(Box<SentPayment>),
    Remote(ControlConnection),
}

impl PaymentBackend {
    /// Checks `payment` against the policy and reserves it in the ledger.
    pub(crate) async fn admit_payment(&self, payment: McpPayment) -> Result<AdmittedPayment, RelayError> {
        match self {
            Self::Local(proxy, principal) => {
                Ok(AdmittedPayment::Local(Box::new(payment.admit(&proxy.admission, principal, None).await?)))
            }
            Self::Remote(control_client) => {
                let mut connection = control_client.connect().await.map_err(RelayFailure::evaluation_failed)?;
                let replacement_credential = connection
                    .send_request::<ControlAdmissionResult>(ControlRequest::AdmitPayment(payment))
                    .await
                    .map_err(RelayFailure::evaluation_failed)??;
                Ok(AdmittedPayment::Remote { connection, replacement_credential })
            }
        }
    }

    /// Records the price that `target` quoted in `challenge`.
    pub(crate) async fn record_challenge(&self, target: McpToolTarget, challenge: &Challenge) {
        match self {
            Self::Local(proxy, principal) => target.record_challenge(&proxy.admission, principal, challenge),
            // This is best effort. Without the challenge, a payment is still checked, though not against the quoted
            // price.
            Self::Remote(control_client) => {
                let challenge = String::from_utf8_lossy(&challenge.to_json(&[true; MAX_OFFERS])).into_owned();
                if let Ok(mut connection) = control_client.connect().await {
                    let _ = connection
                        .send_request::<IgnoredAny>(ControlRequest::RecordChallenge { target, challenge })
                        .await;
                }
            }
        }
    }
}

impl AdmittedPayment {
    /// Counts the payment as sent. Also returns the JSON of an earlier authorization if that must be sent instead.
    pub(crate) fn send(self) -> (PaymentHandle, Option<String>) {
        match self {
            Self::Local(permit) => {
                let (credential, payment) = permit.send();
                (PaymentHandle::Local(Box::new(payment)), credential.into_replacement())
            }
            Self::Remote { connection, replacement_credential } => {
                (PaymentHandle::Remote(connection), replacement_credential)
            }
        }
    }
}

impl PaymentHandle {
    /// Records the server's `response`, which is `None` after a timeout or a crash. Call it before responding to the
    /// client, so that a retry sees an up-to-date ledger.
    pub(crate) async fn record_response(&mut self, response: Option<RpcResponse>) {
        let has_upstream_failed = response.is_none();
        let response = response.unwrap_or(RpcResponse { is_failure: true, ..RpcResponse::default() });
        match self {
            Self::Local(payment) => {
                if has_upstream_failed {
                    payment.mark_upstream_failed();
                }
                payment.record_bare_rpc_response(response);
                OptionFuture::from(payment.record_failure()).await;
            }
            Self::Remote(connection) => {
                let request = ControlRequest::RecordResponse {
                    has_failed: response.is_failure,
                    is_payment_required: response.requires_payment,
                };
                let _ = connection.send_request::<IgnoredAny>(request).await;
            }
        }
    }

    /// Completes the payment, after the response has been written to the client.
    pub(crate) async fn settle(self) {
        match self {
            Self::Local(payment) => payment.complete(),
            Self::Remote(mut connection) => {
                let _ = connection.send_request::<IgnoredAny>(ControlRequest::CompletePayment).await;
            }
        }
    }
}
