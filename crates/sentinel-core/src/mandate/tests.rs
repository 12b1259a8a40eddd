use alloy_primitives::U256;
use proptest::prelude::*;
use sentinel_test_util::build_proptest_config;

use super::{document::MandateDocument, *};
use crate::{payment::evm::EvmSigner, testing::parse_host};

const PAYEE: &str = "0x209693Bc6afc0C5328bA36FaF03C514EF312287C";

fn create_signer() -> EvmSigner {
    EvmSigner::new([7; 32]).unwrap()
}

fn split_words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

fn build_message(modify: impl FnOnce(&mut SpendMandate)) -> SpendMandate {
    let mut message = SpendMandate {
        agent: "default".into(),
        domains: split_words("a.test *.b.test"),
        categories: split_words("*"),
        payees: split_words("*"),
        network: "*".into(),
        maxPerRequestMicroUsd: U256::from(50_000),
        capMicroUsd: U256::from(1_000_000),
        notBefore: 100,
        expiry: 200,
        salt: B256::ZERO,
    };
    modify(&mut message);
    message
}

fn build_signed_document() -> MandateDocument {
    MandateDocument {
        signature: Some(eip712::sign_message(&create_signer(), &build_message(|_| ())).into()),
        message: build_message(|_| ()),
    }
}

#[test]
fn rejects_zero_empty_and_invalid_fields() {
    let get_error =
        |modify: fn(&mut SpendMandate)| Mandate::new(build_message(modify), Address::ZERO).unwrap_err().to_string();
    assert!(get_error(|message| message.capMicroUsd = U256::ZERO).starts_with("capMicroUsd: it is zero"));
    assert!(
        get_error(|message| message.maxPerRequestMicroUsd = U256::ZERO)
            .starts_with("maxPerRequestMicroUsd: it is zero")
    );
    assert!(get_error(|message| message.expiry = 0).starts_with("expiry"));
    assert!(get_error(|message| message.expiry = u64::MAX).starts_with("expiry"));
    assert!(get_error(|message| message.agent = "*".into()).starts_with("agent"));
    assert!(get_error(|message| message.network.clear()).starts_with("network"));
    assert!(get_error(|message| message.domains.clear()).starts_with("domains: it is empty"));
    assert!(get_error(|message| message.domains.push("*".into())).starts_with("domains"));
    assert!(get_error(|message| message.categories = split_words("web_serch")).contains("web_search"));
    assert!(get_error(|message| message.payees = split_words("0x12")).starts_with("payees"));
}

#[test]
fn unknown_property_matches_only_the_wildcard() {
    let subdomain_of_a = parse_host("x.a.test");
    let host_b = parse_host("b.test");
    let subdomain_of_b = parse_host("x.b.test");
    let search = "web_search".parse().unwrap();
    let base_subject =
        MandateSubject { host: &subdomain_of_a, category: None, network: None, pay_to: None, is_spoofable: false };
    let matches = |modify: fn(&mut SpendMandate), subject| {
        Mandate::new(build_message(modify), Address::ZERO).unwrap().matches_subject(subject)
    };
    assert!(matches(|_| (), base_subject) && matches(|_| (), MandateSubject { host: &subdomain_of_b, ..base_subject }));
    assert!(!matches(|_| (), MandateSubject { host: &host_b, ..base_subject }));
    assert!(!matches(|_| (), MandateSubject { is_spoofable: true, pay_to: Some(PAYEE), ..base_subject }));

    let by_category = |message: &mut SpendMandate| message.categories = split_words("web_search");
    assert!(
        matches(by_category, MandateSubject { category: Some(&search), ..base_subject })
            && !matches(by_category, base_subject)
    );
    let by_network = |message: &mut SpendMandate| message.network = "base".into();
    assert!(matches(by_network, MandateSubject { network: Some("eip155:8453"), ..base_subject }));
    assert!(
        !matches(by_network, MandateSubject { network: Some("eip155:84532"), ..base_subject })
            && !matches(by_network, base_subject)
    );
    let by_payee = |message: &mut SpendMandate| message.payees = vec![PAYEE.to_lowercase()];
    assert!(
        matches(by_payee, MandateSubject { is_spoofable: true, pay_to: Some(PAYEE), ..base_subject })
            && !matches(by_payee, base_subject)
    );
}

#[test]
fn validity_includes_start_and_excludes_end() {
    let policy = crate::testing::parse_policy(&format!("payments.mandate_signers = ['{}']", create_signer().address()));
    let get_invalid_reason = |policy, second| {
        build_signed_document()
            .into_mandate()
            .unwrap()
            .find_invalid_reason(policy, Timestamp::from_second(second).unwrap())
    };
    assert_eq!(
        [99, 100, 199, 200].map(|second| get_invalid_reason(&policy, second)),
        [Some(InvalidReason::NotYetValid), None, None, Some(InvalidReason::Expired)]
    );
    assert_eq!(get_invalid_reason(&Policy::default(), 150), Some(InvalidReason::UntrustedSigner));
}

proptest! {
    #![proptest_config(build_proptest_config(512))]

    #[test]
    fn mutation_preserves_message_or_changes_signer(
        start: prop::sample::Index, length in 0..4usize,
        replacement in r#"[\[\]{}",:*0-9a-f. ]{0,3}"#, in_header: bool,
    ) {
        let original = build_signed_document().into_mandate().unwrap();
        let document = build_signed_document();
        let mut text = if in_header { document.to_header_value() } else { document.to_typed_data().to_string() };
        prop_assert_eq!(&MandateDocument::parse(text.as_bytes()).unwrap().message, &original.message);
        let start = start.index(text.len());
        text.replace_range(start..(start + length).min(text.len()), &replacement);
        if let Ok(parsed) = MandateDocument::parse(text.as_bytes()).and_then(MandateDocument::into_mandate) {
            let is_unchanged = parsed.id == original.id && parsed.message == original.message;
            prop_assert!(parsed.signer != original.signer || is_unchanged);
        }
    }
}
