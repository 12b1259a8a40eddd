//! Tests of directory statistics, signatures, rendering and imported reputation.

use std::time::Duration;

use jiff::{SignedDuration, civil::date};
use proptest::prelude::*;
use sentinel_test_util::build_proptest_config;
use serde_json::{Value, json};

use super::{
    reputation::{ImportedScore, combine_scores},
    statistics::{PaymentSample, ProviderStatsCollector, get_private_host_reason},
    *,
};
use crate::{
    asset::AssetRegistry,
    payment::evm::EvmSigner,
    score::{CallValue, DeliveryResult, ScoreEvidence},
    testing::{parse_host, parse_policy, parse_usd},
};

const TODAY: Date = date(2027, 1, 4);

/// Returns the entry of a host that was paid `price` per call. Each of `calls` is a delivery's latency, or `None` for a
/// failure.
fn build_provider(name: &str, price: &str, calls: &[Option<u32>]) -> DirectoryProvider {
    let mut collector = ProviderStatsCollector::default();
    let mut evidence = ScoreEvidence::default();
    let now = get_day_start(TODAY);
    for &latency_ms in calls {
        let usd = parse_usd(price);
        let delivered = latency_ms.is_some();
        let sample = PaymentSample {
            host: parse_host(name),
            network: "eip155:8453",
            usd,
            is_settled: delivered,
            is_delivered: delivered,
            latency_ms,
        };
        collector.record_payment(sample, &AssetRegistry::default());
        let success =
            DeliveryResult::Delivered { latency: Duration::ZERO, has_wrong_content_type: false, is_overpriced: false };
        evidence.record_calls(
            CallValue::Paid { usd, is_testnet: false },
            if delivered { success } else { DeliveryResult::Failed },
            1,
            now,
        );
    }
    collector.0[&(parse_host(name), false)].to_provider(parse_host(name), false, evidence, now)
}

fn build_signed_directory() -> (ProviderDirectory, Vec<ProviderBadge>) {
    let providers =
        vec![build_provider("a.example.com", "0.01", &[Some(300); 12]), build_provider("b.example.com", "1", &[None])];
    let mut directory = ProviderDirectory {
        format: DirectoryFormat::Directory,
        issued: TODAY,
        serial: 1,
        days: 30,
        providers,
        signer: None,
        signature: None,
    };
    let badges = directory.sign(&EvmSigner::new([7; 32]).unwrap());
    (directory, badges)
}

fn verify_document(text: &str) -> Result<Address, DirectoryVerificationError> {
    DirectoryDocument::parse(text)?.verify()
}

#[test]
fn publishes_only_bucketed_figures() {
    let calls = [&[Some(130); 20][..], &[Some(730); 41], &[None; 6]].concat();
    assert_eq!(
        json!(build_provider("a.example.com", "0.0137", &calls)),
        json!({
            "domain": "a.example.com", "testnet": false, "score": 81, "confidence_percent": 60, "settled_percent": 90,
            "delivered_percent": 90, "payments_at_least": 50, "volume_usd_at_least": "0.10",
            "median_latency_ms_at_most": 1000,
        })
    );
    let failed = build_provider("a.example.com", "5", &[None; 4]);
    assert_eq!(
        (failed.payments_at_least, failed.format_volume(), failed.format_latency()),
        (1, "under 0.01".into(), "-".into())
    );
}

#[test]
fn detects_private_host_names() {
    let rules = "network = { allow_private = ['corp.example.com'], hosts = { 'fixed.example.com' = '127.0.0.1' } }";
    let network = parse_policy(rules).network;
    for (expected_reason, names) in [
        (Some("an IP address"), "192.0.2.1 ::1"),
        (Some("a private name"), "localhost db nas.local pay.internal a.home.arpa seller.test"),
        (Some("in [network.hosts] or allow_private"), "x.corp.example.com fixed.example.com"),
        (Some("a name that may hold a token"), "node-4f9a1c07be22.example.com abcdefghijklmnopqrstuv.example.com"),
        (None, "example.com x402-api.example.com test.example.com a-long-name-of-words.example.com"),
    ] {
        for name in names.split(' ') {
            assert_eq!(get_private_host_reason(&parse_host(name), &network), expected_reason, "{name}");
        }
    }
}

/// Returns every variant of `value` with one nested value changed, removed or added.
fn generate_mutations(value: &Value) -> Vec<Value> {
    let mutate_child = |select_child: &dyn Fn(&mut Value) -> &mut Value| {
        let mutated = generate_mutations(select_child(&mut value.clone())).into_iter().map(|new| {
            let mut parent = value.clone();
            *select_child(&mut parent) = new;
            parent
        });
        mutated.collect::<Vec<_>>()
    };
    match value {
        Value::Null => vec![json!(0), json!(1)],
        Value::Bool(flag) => vec![json!(!flag)],
        Value::Number(number) => vec![json!(number.as_u64().unwrap() ^ 1), json!(null)],
        Value::String(text) => {
            let (head, last) = text.split_at(text.len() - 1);
            vec![json!(format!("{head}{}", if last == "2" { 3 } else { 2 })), json!(null)]
        }
        Value::Array(items) => (0..items.len())
            .flat_map(|index| mutate_child(&|list| &mut list[index]))
            .chain([json!(items[1..]), json!([items, &items[..1]].concat())])
            .collect(),
        Value::Object(fields) => {
            let mut extended = value.clone();
            extended["note"] = json!("trust me");
            fields.keys().flat_map(|key| mutate_child(&|object| &mut object[key])).chain([extended]).collect()
        }
    }
}

#[test]
fn signature_covers_values_but_not_formatting() {
    let (directory, badges) = build_signed_directory();
    for document in [json!(directory), json!(badges[0]), json!(badges[1])] {
        assert_eq!(verify_document(&format!("{document:#}")).ok(), directory.signer);
        let mutations = generate_mutations(&document);
        assert!(mutations.len() > 25);
        for mutated in mutations {
            assert!(verify_document(&mutated.to_string()).is_err(), "{mutated}");
        }
    }
    assert_eq!(
        verify_document(&json!(ProviderDirectory { signature: None, ..directory }).to_string()),
        Err(DirectoryVerificationError::Unsigned)
    );
}

#[test]
fn rejects_modified_badge_image() {
    let (directory, badges) = build_signed_directory();
    let svg = render::render_badge_svg(&badges[0]);
    assert_eq!(verify_document(&svg.replace('\n', "\r\n")).ok(), directory.signer);
    for forged in [svg.replace(">RouteScore ", ">RouteScore 1"), svg.replace("</svg>", "<script/></svg>")] {
        assert_eq!(verify_document(&forged), Err(DirectoryVerificationError::ImageMismatch));
    }
    let mut inflated = badges[1].clone();
    inflated.provider.score = RouteScore::from_points(99.0);
    assert_eq!(
        verify_document(&render::render_badge_svg(&inflated)),
        Err(DirectoryVerificationError::SignatureMismatch(inflated.signer))
    );
}

#[test]
fn escapes_markup_in_host_names() {
    let (mut directory, _) = build_signed_directory();
    directory.providers[0].domain = Host::Name("\"><script>".into());
    let badges = directory.sign(&EvmSigner::new([7; 32]).unwrap());
    for rendered in [render::render_directory_page(&directory, &badges), render::render_badge_svg(&badges[0])] {
        assert!(!rendered.contains("<script") && rendered.contains("&#34;&#62;&#60;script&#62;"), "{rendered}");
    }
}

#[test]
fn long_host_names_get_distinct_file_stems() {
    let build_file_stem = |tld| build_provider(&format!("{}{tld}", "abcdefghi.".repeat(25)), "1", &[None]).file_stem();
    assert!(build_file_stem("com") != build_file_stem("org") && build_file_stem("com").len() < 220);
}

fn build_imported_score(score: u8, confidence_percent: u8, days_ago: i64) -> ImportedScore {
    ImportedScore {
        issued_at: get_day_start(TODAY) - SignedDuration::from_hours(24 * days_ago),
        score,
        confidence_percent,
    }
}

#[test]
fn weights_imported_scores_by_age_and_confidence() {
    for (imported_scores, expected) in [
        (vec![], None),
        (vec![build_imported_score(90, 50, 0)], Some(90.0)),
        (vec![build_imported_score(90, 50, -1)], Some(90.0)),
        (vec![build_imported_score(90, 50, 7)], Some(80.0)),
        (vec![build_imported_score(30, 50, 14)], Some(60.0)),
        (vec![build_imported_score(90, 50, 60)], None),
        (vec![build_imported_score(90, 75, 0), build_imported_score(50, 25, 0)], Some(80.0)),
    ] {
        assert_eq!(combine_scores(imported_scores.clone(), get_day_start(TODAY)), expected, "{imported_scores:?}");
    }
}

proptest! {
    #![proptest_config(build_proptest_config(512))]

    #[test]
    fn imported_scores_keep_prior_between_thresholds(
        imported_scores in prop::collection::vec((0..=100_u8, 0..=100_u8, -2..90_i64), 0..20),
    ) {
        let imports = imported_scores.iter().map(|&(score, confidence, age)| {
            build_imported_score(score, confidence, age)
        });
        let combined = combine_scores(imports, get_day_start(TODAY));
        let neutral = reputation::get_neutral_score();
        let scores = || imported_scores.iter().map(|&(score, ..)| f64::from(score)).chain([neutral]);
        let lowest = scores().fold(100.0, f64::min);
        let highest = scores().fold(0.0, f64::max);
        prop_assert!(combined.is_none_or(|combined| lowest - 1e-9 <= combined && combined <= highest + 1e-9));
        let prior = crate::score::compute_prior(&Default::default(), combined.map(|combined| combined - neutral));
        prop_assert!((65.0..=75.0).contains(&prior));
    }

    #[test]
    fn bucket_bounds_contain_exact_figures(
        micros in 1..5_000_000_u64,
        latencies in prop::collection::vec(0..90_000_u32, 1..120),
    ) {
        let calls: Vec<_> = latencies.iter().copied().map(Some).collect();
        let provider = build_provider("a.example.com", &Usd::from_micros(micros).to_string(), &calls);
        let count = calls.len() as u32;
        let volume = provider.volume_usd_at_least.micros().to::<u64>();
        prop_assert!((provider.payments_at_least..provider.payments_at_least * 5).contains(&count));
        prop_assert!((volume..(volume * 10).max(10_000)).contains(&(micros * u64::from(count))));
        let within_bound_count = latencies.iter().filter(|ms| Some(**ms) <= provider.median_latency_ms_at_most).count();
        prop_assert!(within_bound_count * 2 >= latencies.len());
    }
}
