//! The admission path that every transport shares, and the permit that it returns.
//!
//! A payment moves through two types. A [`Permit`] owns a message whose payment is reserved in the ledger.
//! [`Permit::send`] consumes it, and returns the message with a [`SentPayment`], which records the outcome.

mod sent_payment;

use std::{sync::Arc, time::Instant};

use sentinel_core::{payment::credential::PaymentCredential, refusal::Refusal};
use sentinel_ledger::{LedgerHandle, RequestInfo};

pub use self::sent_payment::{FailureRecordFuture, SentPayment};
use super::{AdmissionController, PaymentRequest, delivery::ExpectedDelivery, in_flight::InFlightGuard};

/// A message that carries a payment: an HTTP request, a WebSocket message or a line to a stdio server.
pub(crate) trait PaymentCarrier {
    /// The form in which the transport sends the message.
    type Message;

    /// Returns the message to send. With `replacement`, that credential replaces the message's own.
    async fn into_message(self, replacement: Option<&PaymentCredential>) -> Result<Self::Message, Refusal>;
}

impl AdmissionController {
    /// Decides on the `payment` in `carrier`, and returns the message inside a permit once the payment is committed.
    ///
    /// `payment` is an error if it could not be parsed. Monitor mode admits such a message without a reservation, and
    /// it is otherwise refused and recorded under `request_info`. A retry of an undelivered purchase is admitted with
    /// the original authorization in place of the new one.
    pub(crate) async fn admit_message<C: PaymentCarrier>(
        &self,
        request_info: &Arc<RequestInfo>,
        payment: Result<&PaymentRequest, &Refusal>,
        carrier: C,
    ) -> Result<Permit<C::Message>, Refusal> {
        let permit = match payment {
            Ok(payment) => self.admit_payment(payment).await?,
            Err(refusal) => self.handle_unpriced_payment(request_info, refusal.clone()).await?,
        };
        let message = carrier.into_message(permit.replacement_credential.as_ref()).await?;
        Ok(permit.attach_message(message))
    }
}

/// A message `M` whose payment the gate has admitted. Only the gate can create one.
///
/// A transport gets the message by consuming the permit, and from then on the payment counts:
///
/// ```
/// # use sentinel_proxy::gate::{Permit, SentPayment};
/// fn transmit(permit: Permit<String>, wire: &mut Vec<String>) -> SentPayment {
///     let (message, payment) = permit.send();
///     wire.push(message);
///     payment
/// }
/// ```
///
/// Dropping a permit destroys the message and voids the reservation. A transport cannot take the message and leave the
/// permit to be dropped:
///
/// ```compile_fail,E0616
/// # use sentinel_proxy::gate::Permit;
/// fn transmit(permit: Permit<String>, wire: &mut Vec<String>) {
///     wire.push(permit.message);
/// }
/// ```
///
/// Nor can it send twice:
///
/// ```compile_fail,E0382
/// # use sentinel_proxy::gate::Permit;
/// fn transmit(permit: Permit<String>, wire: &mut Vec<String>) {
///     wire.push(permit.send().0);
///     wire.push(permit.send().0);
/// }
/// ```
pub struct Permit<M = ()> {
    message: M,
    reservation: UnsentReservation,
    /// An earlier authorization for the same purchase, which is sent instead of the newly signed one.
    pub(super) replacement_credential: Option<PaymentCredential>,
    /// Whether a receipt for less than the signed amount is trusted, which is true for `upto` from a trusted host.
    pub(super) trusts_reported_charge: bool,
    /// Whether a 2xx status delivers the purchase, before the response body has ended.
    pub(super) is_delivered_by_status: bool,
    /// `None` if the outcome must not affect the seller's score.
    expected_delivery: Option<ExpectedDelivery>,
    issue_time: Instant,
}

impl Permit {
    /// Creates a permit without a message. `reservation` is `None` for a payment that the ledger does not count.
    pub(super) fn new(
        reservation: Option<(LedgerHandle, InFlightGuard)>,
        replacement_credential: Option<PaymentCredential>,
        expected_delivery: Option<ExpectedDelivery>,
    ) -> Self {
        Self {
            message: (),
            reservation: UnsentReservation(reservation.map(|(ledger, in_flight)| Reservation { ledger, in_flight })),
            replacement_credential,
            trusts_reported_charge: false,
            is_delivered_by_status: false,
            expected_delivery,
            issue_time: Instant::now(),
        }
    }

    fn attach_message<M>(self, message: M) -> Permit<M> {
        Permit {
            message,
            reservation: self.reservation,
            replacement_credential: self.replacement_credential,
            trusts_reported_charge: self.trusts_reported_charge,
            is_delivered_by_status: self.is_delivered_by_status,
            expected_delivery: self.expected_delivery,
            issue_time: self.issue_time,
        }
    }
}

impl<M> Permit<M> {
    /// Returns the message for a transport to write, and the payment, which counts as sent from now on.
    pub fn send(self) -> (M, SentPayment) {
        SentPayment::from_permit(self)
    }

    /// Like [`send`](Self::send), for a payment that a process of the agent delivers. Since that process reports the
    /// outcome, the payment counts in full and does not affect the seller's score.
    pub fn delegate_to_agent(mut self) -> (M, SentPayment) {
        self.trusts_reported_charge = false;
        self.disable_scoring();
        self.send()
    }

    /// Returns whether the message has an earlier authorization in place of its own.
    pub(crate) fn is_resend(&self) -> bool {
        self.replacement_credential.is_some()
    }

    /// Prevents the outcome from affecting the seller's score, where a delay or a failure may not be the seller's.
    pub(crate) fn disable_scoring(&mut self) {
        self.expected_delivery = None;
    }

    /// Returns the message, so that the rest of the admission stage can wrap it.
    pub(crate) fn message_mut(&mut self) -> &mut M {
        &mut self.message
    }
}

/// A payment's entry in the ledger, and one request's registration in the table of payments in flight.
struct Reservation {
    ledger: LedgerHandle,
    in_flight: InFlightGuard,
}

impl Reservation {
    /// Withdraws this request's use of the payment. The amount is refunded unless another request has sent it.
    fn void(self) {
        let payment_id = self.in_flight.payment_id;
        tracing::info!(event = "unsent", payment_id, "unsent payment {payment_id} was not sent with this request");
        // The guard is dropped on the ledger's thread, so that an admission sees both changes together.
        let mut in_flight = Some(self.in_flight);
        self.ledger.enqueue_once(move |transaction| {
            drop(in_flight.take());
            transaction.void_reservation(payment_id)
        });
    }
}

/// The reservation of a message that no transport has received. Dropping it voids the reservation.
struct UnsentReservation(Option<Reservation>);

impl Drop for UnsentReservation {
    fn drop(&mut self) {
        if let Some(reservation) = self.0.take() {
            reservation.void();
        }
    }
}
