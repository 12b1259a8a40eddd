//! Tests of usage parsing, pricing, provider configuration and budgets.

use proptest::prelude::*;
use sentinel_test_util::build_proptest_config;
use serde_json::{Value, json};

use super::{
    budget::{ModelBudget, ModelBudgetScope, check_budgets},
    *,
};
use crate::{
    money::Usd,
    testing::{parse_policy, parse_usd},
};

const PRICES_POLICY: &str = "[models.prices]
    m = { input = 2, output = 10, cache_read = 0.2, cache_write = 2.5, cache_write_long = 4, web_search = 0.01, \
          factors = { fast = 2, us = 1.1 }, long = { above = 2_000_000, input = 4, output = 15 } }
    m-2030-01-01 = { input = 1, output = 1 }
    Local = { input = 0, output = 0 }";

fn parse_model_name(text: &str) -> ModelName {
    text.parse().unwrap()
}

fn meter_events(events: &[Value], requested_model: &str) -> MeteredCall {
    let mut accumulator = UsageAccumulator::default();
    for event in events {
        accumulator.record_event(event);
    }
    parse_policy(PRICES_POLICY).models.meter_call(
        &accumulator,
        Some(&parse_model_name(requested_model)),
        TokenEstimate { input: 700, output: 70 },
    )
}

fn get_token_counts(usage: TokenUsage) -> [u64; 4] {
    [usage.input, usage.cache_read, usage.cache_write, usage.output]
}

#[test]
fn counts_each_token_once_for_every_provider() {
    for (usage, expected) in [
        (
            json!({
                "input_tokens": 10, "output_tokens": 5,
                "cache_read_input_tokens": 20, "cache_creation_input_tokens": 30,
            }),
            [10, 20, 30, 5],
        ),
        (
            json!({
                "prompt_tokens": 60, "completion_tokens": 5, "total_tokens": 65,
                "prompt_tokens_details": { "cached_tokens": 20, "cache_write_tokens": 30 },
            }),
            [10, 20, 30, 5],
        ),
        (
            json!({ "input_tokens": 30, "output_tokens": 5, "input_tokens_details": { "cached_tokens": 20 } }),
            [10, 20, 0, 5],
        ),
        (
            json!({
                "prompt_tokens": 30, "completion_tokens": 5,
                "prompt_cache_hit_tokens": 20, "prompt_cache_miss_tokens": 10,
                "prompt_tokens_details": { "cached_tokens": 20 },
            }),
            [10, 20, 0, 5],
        ),
        (json!({ "prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 40 }), [10, 0, 0, 30]),
        (json!({ "prompt_tokens": 8, "total_tokens": 8 }), [8, 0, 0, 0]),
        (json!({ "total_tokens": 8 }), [8, 0, 0, 0]),
        (json!({ "input_tokens": -4, "output_tokens": 1e300, "cache_read_input_tokens": null }), [0, 0, 0, 1 << 32]),
    ] {
        assert_eq!(TokenUsage::from_json(&usage).map(get_token_counts), Some(expected), "{usage}");
    }
    assert_eq!(
        [json!(null), json!({ "cpu": 3 }), json!({ "prompt_tokens": 0 })].map(|usage| TokenUsage::from_json(&usage)),
        [None; 3]
    );
}

#[test]
fn uses_latest_counts_and_estimates_truncated_stream() {
    let initial_usage = json!({ "input_tokens": 10, "cache_read_input_tokens": 20, "output_tokens": 1 });
    let start = json!({ "message": { "model": "m", "usage": initial_usage } });
    let end = json!({ "usage": { "input_tokens": 15, "cache_read_input_tokens": null, "output_tokens": 50 } });
    for (events, expected, is_estimated) in [
        (vec![start.clone(), end], [15, 20, 0, 50], false),
        (vec![start], [10, 20, 0, 70], true),
        (vec![json!({ "model": "m", "usage": null })], [700, 0, 0, 70], true),
    ] {
        let call = meter_events(&events, "m");
        assert_eq!((get_token_counts(call.usage), call.is_estimated), (expected, is_estimated));
    }
}

#[test]
fn prices_every_reported_component() {
    let million_input_tokens = json!({ "input_tokens": 1_000_000 });
    let build_response = |extra_fields: Value| {
        let mut usage = million_input_tokens.clone();
        usage.as_object_mut().unwrap().extend(extra_fields.as_object().unwrap().clone());
        json!({ "usage": usage })
    };
    let build_iteration = |kind, model| json!({ "type": kind, "model": model, "input_tokens": 1_000_000 });
    let iterations = [
        build_iteration("message", "m"),
        build_iteration("compaction", "m"),
        build_iteration("advisor_message", "m-2030-01-01"),
    ];
    for (response, cost) in [
        (build_response(json!({ "output_tokens": 1000, "cache_read_input_tokens": 10_000 })), "2.012"),
        (
            build_response(
                json!({ "cache_creation_input_tokens": 3000, "cache_creation": { "ephemeral_1h_input_tokens": 1000 } }),
            ),
            "2.009",
        ),
        (
            build_response(
                json!({ "speed": "fast", "inference_geo": "us", "server_tool_use": { "web_search_requests": 3 } }),
            ),
            "4.43",
        ),
        (json!({ "usage": million_input_tokens, "tool_usage": { "web_search": { "num_requests": 3 } } }), "2.03"),
        (json!({ "usage": million_input_tokens, "service_tier": "fast" }), "4"),
        (build_response(json!({ "cache_read_input_tokens": 1_000_000 })), "2.2"),
        (build_response(json!({ "cache_read_input_tokens": 1_000_001 })), "8.000004"),
        (build_response(json!({ "iterations": iterations })), "5"),
        (json!({ "usage": { "cache_read_input_tokens": 1 } }), "0.000001"),
    ] {
        assert_eq!(meter_events(std::slice::from_ref(&response), "m").cost, Some(parse_usd(cost)), "{response}");
    }
}

#[test]
fn prices_each_fallback_attempt_by_its_model() {
    let build_iteration =
        |kind, model, output| json!({ "type": kind, "model": model, "input_tokens": 1000, "output_tokens": output });
    let start = json!({ "message": { "model": "m", "usage": { "input_tokens": 1000, "cache_read_input_tokens": 9 } } });
    let iterations = [
        build_iteration("message", "m", 100),
        build_iteration("message", "m-2030-01-01", 50),
        build_iteration("fallback_message", "m-2030-01-01", 50),
    ];
    let end = json!({ "usage": { "input_tokens": 2000, "output_tokens": 100, "iterations": iterations } });
    let call = meter_events(&[start, end], "m");
    assert_eq!((call.model.as_str(), get_token_counts(call.usage)), ("m-2030-01-01", [3000, 0, 0, 200]));
    assert_eq!(call.cost, Some(parse_usd("0.0051")));
}

#[test]
fn prefers_price_of_reported_model() {
    for (reported_model, requested_model, expected_model, cost) in [
        ("m-20300202", "local", "m-20300202", Some("2")),
        ("m@20300202", "x", "m@20300202", Some("2")),
        ("M-2030-01-01", "m", "M-2030-01-01", Some("1")),
        ("weights.gguf", "local", "local", Some("0")),
        ("m-pro", "x", "m-pro", None),
        ("m-pro-20300202", "x", "m-pro-20300202", None),
        ("a secret \u{1b}[2J", "x", "(other)", None),
    ] {
        let call = meter_events(
            &[json!({ "model": reported_model, "usage": { "input_tokens": 1_000_000 } })],
            requested_model,
        );
        assert_eq!((call.model.as_str(), call.cost), (expected_model, cost.map(parse_usd)));
    }
}

#[test]
fn built_in_providers_have_priced_models() {
    let models = ModelRegistry::default();
    assert_eq!(models.providers().len(), 3);
    for provider in models.providers() {
        for model in
            [EffortLevel::Low, EffortLevel::Medium, EffortLevel::High].map(|effort| provider.select_model(effort))
        {
            assert!(models.find_price(model).is_some_and(|price| price.output > price.input), "{model}");
        }
    }
}

#[test]
fn policy_overrides_and_adds_providers() {
    let models = parse_policy(
        "[models]
         order = ['local']
         providers.local = { base_url = 'http://localhost:11434/v1/', model = 'small', high = 'big' }
         providers.anthropic.low = 'tiny'
         prices.gpt-4o = { input = 1, output = 1 }",
    )
    .models;
    let [local, anthropic, ..] = models.providers() else { panic!() };
    assert_eq!((&*local.base_url, local.api, &local.key_env), ("http://localhost:11434/v1", ModelApi::OpenAi, &None));
    assert_eq!(
        [EffortLevel::Low, EffortLevel::High].map(|effort| local.select_model(effort).as_str()),
        ["small", "big"]
    );
    assert_eq!((anthropic.api, anthropic.select_model(EffortLevel::Low).as_str()), (ModelApi::Anthropic, "tiny"));
    assert_eq!(models.find_price(&parse_model_name("gpt-4o-2024-08-06")).unwrap().input, Usd::ONE);
    assert_eq!(
        ["localhost:11434", "localhost:80"].map(|endpoint| models.is_provider_endpoint(&endpoint.parse().unwrap())),
        [true, false]
    );

    for (table, expected) in [
        ("order = ['nobody']", "has no table"),
        ("providers.a.model = 'm'", "needs a base_url"),
        ("providers.a = { base_url = 'a.test', model = 'm' }", "starts with http"),
        ("providers.a = { base_url = 'http://a.test', high = 'm' }", "needs a model"),
        ("prices.m.input = 1", "missing field `output`"),
        ("prices.'a b' = { input = 1, output = 1 }", "is not a model's name"),
        ("prices = { m = { input = 1, output = 1 }, M = { input = 2, output = 2 } }", "two prices"),
    ] {
        let error = toml::from_str::<ModelRegistry>(table).unwrap_err().to_string();
        assert!(error.contains(expected), "{table}: {error}");
    }
}

#[test]
fn rejects_exhausted_budget_and_unpriced_model() {
    let models = parse_policy(PRICES_POLICY).models;
    let build_budget = |scope, spent| ModelBudget { scope, limit: Usd::ONE, spent: parse_usd(spent) };
    for (budgets, model, expected_code) in [
        (vec![], "x", None),
        (vec![build_budget(ModelBudgetScope::GlobalDaily, "0.999999")], "m", None),
        (vec![build_budget(ModelBudgetScope::GlobalDaily, "0")], "x", Some("model_unpriced")),
        (vec![build_budget(ModelBudgetScope::GlobalDaily, "1")], "m", Some("model_budget_exceeded")),
        (
            vec![build_budget(ModelBudgetScope::GlobalDaily, "0"), build_budget(ModelBudgetScope::Agent, "2")],
            "m",
            Some("agent_model_budget_exceeded"),
        ),
        (
            vec![build_budget(ModelBudgetScope::Run, "1"), build_budget(ModelBudgetScope::Run, "0")],
            "m",
            Some("run_model_budget_exceeded"),
        ),
    ] {
        assert_eq!(
            check_budgets(&budgets, &models, &parse_model_name(model)).err().map(|refusal| refusal.code.as_str()),
            expected_code
        );
    }
}

proptest! {
    #![proptest_config(build_proptest_config(256))]

    #[test]
    fn cost_is_exact_value_rounded_up(tokens: [u32; 4], prices: [u32; 4]) {
        let [input_price, output_price, read_price, write_price] = prices.map(|price| Usd::from_micros(price.into()));
        let table = format!(
             "input = '{input_price}'\noutput = '{output_price}'\n\
              cache_read = '{read_price}'\ncache_write = '{write_price}'"
         );
         let price: ModelPrice = toml::from_str(&table).unwrap();
        let [input, output, cache_read, cache_write] = tokens.map(u64::from);
        let usage = TokenUsage { input, output, cache_read, cache_write, ..TokenUsage::default() };
        let cost = price.compute_cost(usage, &[]);
        let exact: u128 = tokens.iter().zip(prices).map(|(count, price)| u128::from(*count) * u128::from(price)).sum();
        prop_assert_eq!(cost.micros().to::<u128>(), exact.div_ceil(1_000_000));
    }
}
