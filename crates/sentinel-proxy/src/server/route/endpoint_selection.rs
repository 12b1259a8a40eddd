//! Finds the endpoint of a route that issued the challenge for a given payment.

use std::{cmp::Reverse, sync::Arc};

use sentinel_core::{
    payment::{PaymentTerms, credential::PaymentCredential},
    policy::RouteEndpoint,
};
use sentinel_ledger::RequestInfo;

use super::RoutedRequest;

/// The evidence that a payment is for one endpoint. The fields are compared in order, and the greatest is selected.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct EndpointMatch {
    /// Whether the endpoint has offered, or has been paid at, the payment's payee.
    has_payee: bool,
    /// How closely the URL in the payment matches, which distinguishes sellers that share a payee.
    url_score: usize,
    /// The endpoint's best offer with that payee among those that were forwarded for this request.
    forwarded_offer: Option<OfferMatch>,
    is_requested: bool,
    endpoint_index: Reverse<usize>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct OfferMatch {
    has_same_amount: bool,
    /// The offer's index among the forwarded offers, where 0 is the newest.
    age: Reverse<usize>,
}

/// Returns the index of the endpoint that `credential` pays, or `None` if there is no evidence for any.
///
/// Endpoints that `request` may not be sent to are considered too, so that a payment for one of them is not mistaken
/// for a payment to the requested endpoint.
pub(super) async fn select_endpoint(request: &RoutedRequest<'_>, credential: &PaymentCredential) -> Option<usize> {
    let gate = request.context.gate();
    let endpoints = &request.route_match.route.endpoints;
    let requested_index = request.route_match.endpoint_index;
    let request_info = request.context.build_request_info();
    let request_infos: Vec<_> = endpoints
        .iter()
        .map(|endpoint| Arc::new(RequestInfo { origin: endpoint.origin.clone(), ..RequestInfo::clone(&request_info) }))
        .collect();
    let signed_terms = match request_infos.iter().find_map(|info| gate.decode_signed_terms(info, credential)) {
        Some(terms) if endpoints.len() > 1 => terms,
        // The gate refuses a payment that cannot be decoded.
        _ => return Some(requested_index),
    };

    let has_same_payee =
        |terms: &PaymentTerms| terms.asset == signed_terms.asset && terms.pay_to == signed_terms.pay_to;
    let mut has_payee: Vec<_> = request_infos.iter().map(|info| gate.has_offered(info, has_same_payee)).collect();
    if !has_payee.contains(&true) {
        has_payee = gate.check_known_payees(request_infos, signed_terms.clone()).await;
    }

    let resource_url = credential.parse_resource_url();
    let router = &request.context.session.proxy.router;
    let match_endpoint = |(index, endpoint): (usize, &RouteEndpoint)| EndpointMatch {
        has_payee: has_payee[index],
        url_score: resource_url.as_ref().map_or(0, |url| score_url_match(url, endpoint)),
        forwarded_offer: router
            .list_forwarded_offers(request.build_offer_key(), endpoint)
            .into_iter()
            .filter(|(_, terms)| has_same_payee(terms))
            .map(|(age, terms)| OfferMatch {
                has_same_amount: terms.atomic_amount == signed_terms.atomic_amount,
                age: Reverse(age),
            })
            .max(),
        is_requested: index == requested_index,
        endpoint_index: Reverse(index),
    };
    let best_match = endpoints.iter().enumerate().map(match_endpoint).max()?;
    let has_evidence = best_match.has_payee || best_match.url_score > 0 || best_match.forwarded_offer.is_some();
    has_evidence.then_some(best_match.endpoint_index.0)
}

/// Returns zero unless `url` has the host of `endpoint`. A matching path, and then a matching port, raise the score.
/// Neither is required, because a seller behind a reverse proxy may not know its own scheme, port or path.
fn score_url_match(url: &url::Url, endpoint: &RouteEndpoint) -> usize {
    if url.host_str().and_then(|host| host.parse().ok()).as_ref() != Some(endpoint.origin.host()) {
        return 0;
    }
    let has_same_port = url.port_or_known_default() == Some(endpoint.origin.endpoint.port);
    let path_score = if endpoint.strip_path_prefix(url.path()).is_some() { 1 + endpoint.path.len() } else { 0 };
    1 + usize::from(has_same_port) + 2 * path_score
}
