//! The fourth stage: submits a request's payment to the gate, and checks a model call against its budgets.

use std::{path::Path, sync::Arc};

use http::{HeaderMap, header::CONTENT_ENCODING};
use sentinel_core::{
    payment::{
        credential::PaymentCredential, embedded::EmbeddedPayment, purchase::PurchaseId, x402::refuse_unsupported,
    },
    refusal::Refusal,
};
use sentinel_ledger::RequestInfo;
use sentinel_net::transport::{BoxBody, copy_headers_except};
use serde_json::Value;

use crate::{
    gate::{PaymentCarrier, PaymentRequest, Permit},
    server::{
        body::{BufferedBody, InspectedBody, create_unknown_purchase, get_whole_body},
        context::RequestContext,
        meter::{self, ModelCallMeter},
        payment_request::{build_embedded_payment_request, find_header_credential, set_payment_header},
    },
};

/// A request that may be sent.
pub(in crate::server) struct AdmittedRequest {
    pub(super) body: AdmittedBody,
    /// Set for a call to a model.
    pub(super) meter: Option<Box<ModelCallMeter>>,
}

/// The body of an admitted request. That of a paid request is inside its permit.
pub(super) enum AdmittedBody {
    Unpaid(Option<BoxBody>),
    Paid(Box<AdmittedPayment>),
}

pub(super) struct AdmittedPayment {
    pub(super) permit: Permit<Option<BoxBody>>,
    pub(super) details: PaymentDetails,
}

/// What the stages after sending need to know about a payment.
#[derive(Default)]
pub(super) struct PaymentDetails {
    /// The newly signed payment, if an earlier authorization is sent instead of it.
    pub(super) replaced_payment: Option<PaymentRequest>,
    /// For a payment in an MCP or A2A message, the id of the response that decides its outcome.
    pub(super) response_id: Option<Value>,
}

/// Decides whether the request of `context` may be sent with `body`.
pub(in crate::server) async fn admit(
    context: &mut RequestContext<'_>,
    body: Option<InspectedBody>,
) -> Result<AdmittedRequest, Refusal> {
    if context.inspection.head_payment.is_present() || body.as_ref().is_some_and(InspectedBody::needs_decision) {
        return Box::pin(admit_paid_request(context, body)).await;
    }
    if context.access.config.wallet.is_some() {
        context.replay_body = get_whole_body(body.as_ref());
    }
    admit_unpaid_request(context, body.map(BoxBody::new)).await
}

/// Admits a request in which inspection found no payment.
pub(in crate::server) async fn admit_unpaid_request(
    context: &RequestContext<'_>,
    mut body: Option<BoxBody>,
) -> Result<AdmittedRequest, Refusal> {
    let meter = admit_model_call(context, &mut body, false).await?;
    Ok(AdmittedRequest { body: AdmittedBody::Unpaid(body), meter })
}

/// Admits the request again, with the `credential` that the wallet signed and a copy of `body`.
pub(super) async fn admit_wallet_payment(
    context: &mut RequestContext<'_>,
    credential: PaymentCredential,
    body: &BufferedBody,
) -> Result<AdmittedRequest, Refusal> {
    let request_info = context.build_request_info();
    let purchase = context.identify_purchase(body).await;
    let payment = build_payment_request(context, &request_info, credential, purchase);
    let gate = context.gate();
    let carrier = WalletCarrier { headers: &mut context.head.headers, credential: &payment.credential, body };
    let permit = gate.admit_message(&request_info, Ok(&payment), carrier).await?;
    let details = PaymentDetails { replaced_payment: permit.is_resend().then_some(payment), response_id: None };
    finish_paid_admission(context, AdmittedPayment { permit, details }).await
}

async fn admit_paid_request(
    context: &mut RequestContext<'_>,
    mut body: Option<InspectedBody>,
) -> Result<AdmittedRequest, Refusal> {
    let gate = context.gate();
    let request_info = context.build_request_info();
    let whole_body = get_whole_body(body.as_ref());
    let parsed = parse_payment(context, &request_info, body.as_mut(), whole_body.as_ref()).await;

    let checkout_permit = match &parsed {
        Ok(parsed) => admit_accompanying_checkout(context, &request_info, &parsed.request).await?,
        Err(_) => None,
    };
    let carrier = HttpCarrier {
        headers: &mut context.head.headers,
        body: body.map(BoxBody::new),
        whole_body: whole_body.as_ref(),
        payment: parsed.as_ref().ok(),
        spool_directory: &context.session.proxy.spool_directory,
    };
    let mut permit = gate.admit_message(&request_info, parsed.as_ref().map(|parsed| &parsed.request), carrier).await?;
    if let Some(checkout_permit) = checkout_permit {
        drop(checkout_permit.delegate_to_agent());
    }
    // The agent is still sending the body, so it may be the cause of a delay or a timeout.
    if whole_body.is_none() {
        permit.disable_scoring();
    }

    let details = match parsed {
        Ok(ParsedPayment { request, embedded }) => PaymentDetails {
            replaced_payment: permit.is_resend().then_some(request),
            response_id: embedded.as_ref().and_then(EmbeddedPayment::get_response_id),
        },
        Err(_) => PaymentDetails::default(),
    };
    finish_paid_admission(context, AdmittedPayment { permit, details }).await
}

/// Applies the model budgets to a request whose `payment` is admitted. A refusal drops the permit, which voids it.
async fn finish_paid_admission(
    context: &RequestContext<'_>,
    mut payment: AdmittedPayment,
) -> Result<AdmittedRequest, Refusal> {
    let meter = admit_model_call(context, payment.permit.message_mut(), true).await?;
    Ok(AdmittedRequest { body: AdmittedBody::Paid(Box::new(payment)), meter })
}

/// If the request calls a model, checks it against the model budgets and wraps `body` so that it is metered.
async fn admit_model_call(
    context: &RequestContext<'_>,
    body: &mut Option<BoxBody>,
    is_paid: bool,
) -> Result<Option<Box<ModelCallMeter>>, Refusal> {
    match meter::classify_request(context) {
        Some(path_kind) => Box::pin(ModelCallMeter::start(context, path_kind, body, is_paid)).await,
        None => Ok(None),
    }
}

/// Admits the checkout of a request that also has `payment`. A payment does not bound the total of the order, so the
/// order needs its own approval.
async fn admit_accompanying_checkout(
    context: &RequestContext<'_>,
    request_info: &Arc<RequestInfo>,
    payment: &PaymentRequest,
) -> Result<Option<Permit>, Refusal> {
    if !context.inspection.head_payment.is_checkout || matches!(payment.credential, PaymentCredential::Checkout(_)) {
        return Ok(None);
    }
    let credential = PaymentCredential::for_checkout(payment.purchase);
    let checkout = build_payment_request(context, request_info, credential, payment.purchase);
    context.gate().admit_payment(&checkout).await.map(Some)
}

/// The one payment of a request.
struct ParsedPayment {
    request: PaymentRequest,
    /// Set if the body contains the payment. The headers may then contain a copy.
    embedded: Option<EmbeddedPayment>,
}

/// Finds the payment in the headers or in `body`, and the purchase that it is for.
async fn parse_payment(
    context: &RequestContext<'_>,
    request_info: &Arc<RequestInfo>,
    body: Option<&mut InspectedBody>,
    whole_body: Option<&BufferedBody>,
) -> Result<ParsedPayment, Refusal> {
    let embedded = match body {
        Some(body) if body.needs_decision() => Some(body.take_payment().await?),
        _ => None,
    };
    let header_credential = find_header_credential(&context.head.headers)?;

    if let Some(embedded) = embedded {
        let query = context.head.uri.query();
        let disconnect_probe = context.create_disconnect_probe();
        let mut request =
            build_embedded_payment_request(context.gate(), request_info, query, &embedded, disconnect_probe);
        if let Some(credential) = header_credential {
            if !credential.has_same_json(&embedded.credential) {
                return Err(refuse_unsupported("a payment in the headers together with another in the body"));
            }
            request.credential = credential;
        }
        return Ok(ParsedPayment { request, embedded: Some(embedded) });
    }

    let purchase = match whole_body {
        Some(body) => context.identify_purchase(body).await,
        // The purchases of a route are looked up by their content, so this one could not be matched with its retry.
        None if request_info.route_hash.is_some() => {
            return Err(refuse_unsupported(
                "a payment on a route whose request body is too long or too slow to buffer",
            ));
        }
        None => create_unknown_purchase(),
    };
    let credential = header_credential.unwrap_or_else(|| PaymentCredential::for_checkout(purchase));
    Ok(ParsedPayment { request: build_payment_request(context, request_info, credential, purchase), embedded: None })
}

fn build_payment_request(
    context: &RequestContext<'_>,
    request_info: &Arc<RequestInfo>,
    credential: PaymentCredential,
    purchase: PurchaseId,
) -> PaymentRequest {
    let query = context.head.uri.query();
    PaymentRequest::new(request_info.clone(), query, credential, purchase, context.create_disconnect_probe())
}

/// A request in which the agent sent a payment.
struct HttpCarrier<'a> {
    headers: &'a mut HeaderMap,
    body: Option<BoxBody>,
    whole_body: Option<&'a BufferedBody>,
    /// `None` if the payment could not be parsed.
    payment: Option<&'a ParsedPayment>,
    spool_directory: &'a Arc<Path>,
}

impl PaymentCarrier for HttpCarrier<'_> {
    type Message = Option<BoxBody>;

    async fn into_message(self, replacement: Option<&PaymentCredential>) -> Result<Self::Message, Refusal> {
        let Some((replacement, payment)) = replacement.zip(self.payment) else { return Ok(self.body) };
        if matches!(payment.request.credential, PaymentCredential::Header(..)) {
            set_payment_header(self.headers, Some(&payment.request.credential), replacement);
        }
        let Some((embedded, whole_body)) = payment.embedded.as_ref().zip(self.whole_body) else { return Ok(self.body) };
        let decoded_body = whole_body.replace_payment(embedded, replacement, self.spool_directory).await?;
        *self.headers = copy_headers_except(self.headers, |name| name == CONTENT_ENCODING);
        Ok(decoded_body.to_body(self.headers))
    }
}

/// A request to which the wallet adds a payment.
struct WalletCarrier<'a> {
    headers: &'a mut HeaderMap,
    credential: &'a PaymentCredential,
    body: &'a BufferedBody,
}

impl PaymentCarrier for WalletCarrier<'_> {
    type Message = Option<BoxBody>;

    async fn into_message(self, replacement: Option<&PaymentCredential>) -> Result<Self::Message, Refusal> {
        let credential = replacement.unwrap_or(self.credential);
        // An MPP credential replaces the agent's own `Authorization`, since a server reads only one.
        if let PaymentCredential::Header(name, _) = credential {
            self.headers.remove(name);
        }
        set_payment_header(self.headers, None, credential);
        Ok(self.body.to_body(self.headers))
    }
}
