//! The outer proxy's state for a payment that a process inside the run delivers to a stdio server.
//!
//! That process belongs to the agent, so its reports decide only whether the purchase stays locked for a retry. They
//! cannot cause a refund, record a receipt or change a score.

use std::{io, os::fd::AsFd, sync::Arc};

use sentinel_core::payment::responses::RpcResponse;
use sentinel_ledger::Principal;
use sentinel_proxy::gate::{AdmissionController, DisconnectProbe, SentPayment, stdio::McpPayment};
use tokio::net::TcpStream;

use super::ControlAdmissionResult;

/// The error for a report on a connection that has no admitted payment.
#[derive(Debug, thiserror::Error)]
#[error("this connection has no open payment")]
pub(super) struct NoOpenPaymentError;

/// The open payment of one control connection, which has at most one.
pub(super) struct ControlPaymentSession {
    open_payment: Option<SentPayment>,
    disconnect_probe: DisconnectProbe,
}

impl ControlPaymentSession {
    /// Creates the session of the connection `tcp`. This fails if its descriptor cannot be duplicated.
    pub(super) fn from_stream(tcp: &TcpStream) -> io::Result<Self> {
        // The duplicate shares the socket's non-blocking mode, so `peek` never blocks.
        let tcp = std::net::TcpStream::from(tcp.as_fd().try_clone_to_owned()?);
        let is_disconnected = move || match tcp.peek(&mut [0]) {
            Ok(byte_count) => byte_count == 0,
            Err(error) => error.kind() != io::ErrorKind::WouldBlock,
        };
        Ok(Self { open_payment: None, disconnect_probe: Arc::new(is_disconnected) })
    }

    pub(super) fn has_open_payment(&self) -> bool {
        self.open_payment.is_some()
    }

    /// Submits `payment` to `gate` for `principal`. A payment that is still open becomes undelivered.
    pub(super) async fn admit_payment(
        &mut self,
        gate: &AdmissionController,
        principal: &Principal,
        payment: McpPayment,
    ) -> ControlAdmissionResult {
        self.open_payment = None;
        let permit = payment.admit(gate, principal, Some(self.disconnect_probe.clone())).await?;
        let (credential, sent_payment) = permit.delegate_to_agent();
        self.open_payment = Some(sent_payment);
        Ok(credential.into_replacement())
    }

    /// Records the server's response to the open payment, and returns once a failure is in the ledger.
    pub(super) async fn record_response(
        &mut self,
        is_failure: bool,
        requires_payment: bool,
    ) -> Result<(), NoOpenPaymentError> {
        let payment = self.open_payment.as_mut().ok_or(NoOpenPaymentError)?;
        payment.record_bare_rpc_response(RpcResponse { is_failure, requires_payment, ..RpcResponse::default() });
        if let Some(failure_record) = payment.record_failure() {
            failure_record.await;
        }
        Ok(())
    }

    /// Closes the open payment, whose response has reached the client.
    pub(super) fn complete_payment(&mut self) -> Result<(), NoOpenPaymentError> {
        self.open_payment.take().ok_or(NoOpenPaymentError)?.complete();
        Ok(())
    }
}
