//! The sixth stage: removes the offers of a 402 that would be refused, and in wallet mode pays one of the others.

use http::StatusCode;
use sentinel_core::refusal::Refusal;

use super::{
    admit::admit_wallet_payment,
    send::{Exchange, send},
};
use crate::server::{context::RequestContext, error_response::ProxyError, offer_filter, wallet_signer};

/// Edits or replaces the response in `exchange`. Any response other than a 402 is left unchanged.
pub(in crate::server) async fn inspect_response(
    context: &mut RequestContext<'_>,
    exchange: &mut Exchange,
) -> Result<(), ProxyError> {
    if !is_challenge(exchange) {
        return Ok(());
    }
    Box::pin(handle_challenge(context, exchange)).await
}

async fn handle_challenge(context: &mut RequestContext<'_>, exchange: &mut Exchange) -> Result<(), ProxyError> {
    filter_challenge(context, exchange).await?;

    let Some(body) = context.replay_body.take() else { return Ok(()) };
    let host = context.access.origin.host();
    let credential = wallet_signer::sign_cheapest_offer(&context.session.proxy, host, &mut exchange.response).await;
    let Some(credential) = credential else { return Ok(()) };

    // The wallet's payment is admitted and sent like any other.
    let request = admit_wallet_payment(context, credential, &body).await?;
    *exchange = send(context, request).await?;
    if is_challenge(exchange) {
        filter_challenge(context, exchange).await?;
    }
    Ok(())
}

/// Removes the offers that would be refused from a 402. Fails if none remains and there is no free alternative.
async fn filter_challenge(context: &RequestContext<'_>, exchange: &mut Exchange) -> Result<(), Refusal> {
    let gate = context.gate();
    // The seller has rejected the earlier authorization, so the new payment that it replaced needs a decision.
    if let Some(payment) = &exchange.payment
        && let Some(replaced_payment) = &payment.details.replaced_payment
        && let Some(refusal) = gate.refuse_unresolved_retry(replaced_payment).await
    {
        return Err(refusal);
    }

    let request_info = context.build_request_info();
    let is_after_payment = exchange.payment.is_some();
    let response = &mut exchange.response;
    let verdict =
        offer_filter::filter_offers(gate, &request_info, context.head.uri.query(), response, is_after_payment).await;
    offer_filter::preserve_free_access(context, response, verdict).await
}

fn is_challenge(exchange: &Exchange) -> bool {
    exchange.response.status() == StatusCode::PAYMENT_REQUIRED
}
