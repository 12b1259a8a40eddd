//! Tests of the streaming model parsers.

use proptest::prelude::*;
use sentinel_test_util::build_proptest_config;
use serde_json::{Value, json};

use super::*;
use crate::{
    model::{
        ModelRegistry, TokenEstimate, UsageAccumulator,
        budget::{ModelBudget, ModelBudgetScope},
    },
    money::Usd,
    stream::ChunkReader,
    testing::parse_policy,
};

fn feed_in_chunks<R: ChunkReader>(mut reader: R, text: &str, chunk_bytes: usize) -> R {
    for chunk in text.as_bytes().chunks(chunk_bytes) {
        reader.feed(chunk);
    }
    reader
}

#[test]
fn classifies_path_after_normalization() {
    use ModelPathKind::*;
    for (path, expected_elsewhere, expected_at_provider) in [
        ("/v1/messages", PossibleModelCall, ModelCall),
        ("//V1/./%4Dessages/", PossibleModelCall, ModelCall),
        ("/v1/files/../messages;x=1", PossibleModelCall, ModelCall),
        ("/v1%2Fchat\\completions", ModelCall, ModelCall),
        ("/openai/deployments/d/embeddings", PossibleModelCall, ModelCall),
        ("/v1/models/claude:streamRawPredict", PossibleModelCall, ModelCall),
        ("/v1/messages/count_tokens", NotModelCall, NotModelCall),
        ("/v1/files", NotModelCall, NotModelCall),
        ("/v1/messages/batches", Unmetered, Unmetered),
        ("/v1/files/../batches", NotModelCall, Unmetered),
        ("/v1/images/generations", NotModelCall, Unmetered),
    ] {
        assert_eq!(
            [false, true].map(|is_provider| classify_path(path, false, is_provider)),
            [expected_elsewhere, expected_at_provider],
            "{path}"
        );
    }
    assert_eq!(
        [("/v1/realtime", false), ("/any", true), ("/messages", false)].map(|(path, is_provider)| classify_path(
            path,
            true,
            is_provider
        )),
        [Unmetered, Unmetered, NotModelCall]
    );
}

#[test]
fn rejects_request_before_its_last_byte() {
    let models = parse_policy("models.prices.m = { input = 1, output = 1 }").models;
    let budgets = [ModelBudget { scope: ModelBudgetScope::GlobalDaily, limit: Usd::ONE, spent: Usd::ZERO }];
    let padded = format!(r#"{{"input":"","model":{}"m"}}"#, " ".repeat(70_000));
    let unpriced = Some("model_unpriced");
    let unmetered = Some("model_unmetered");
    for (body, expected_if_certain, expected_otherwise) in [
        (r#"{"messages":[{"model":"x","content":"\"model\":\"x\""}],"model":"m","background":false}"#, None, None),
        (r#"{"messages":[],"model":"x"}"#, unpriced, unpriced),
        ("\u{feff} {\"m\\u006fdel\" : \"x\", \"input\":\"\"}", unpriced, unpriced),
        (r#"{"prompt":"","model":["m"]}"#, unpriced, unpriced),
        (&padded, unpriced, unpriced),
        (r#"{"model":"m","input":"","MODEL":"x"}"#, unmetered, unmetered),
        (r#"{"model":"m","input":"","background":true}"#, unmetered, unmetered),
        (r#"{"model":"Corolla","answers":[]}"#, unpriced, None),
        (r#"{"content":"hello"}"#, unmetered, None),
        ("To=1&Body=hello", unmetered, None),
    ] {
        for (is_certain, expected) in [(true, expected_if_certain), (false, expected_otherwise)] {
            for chunk_bytes in [1, 7, usize::MAX] {
                let result = feed_in_chunks(ModelRequestParser::new(is_certain), body, chunk_bytes)
                    .check_budgets(Ok(&budgets), &models);
                assert_eq!(result.err().map(|refusal| refusal.code.as_str()), expected, "{body:.80}");
            }
        }
    }
}

#[test]
fn caps_token_estimate_of_media() {
    let estimate_thousands = |key: &str| {
        let body = json!({ "messages": [{ key: "A".repeat(400_000) }] }).to_string();
        feed_in_chunks(ModelRequestParser::new(true), &body, 1000).estimate_tokens() / 1000
    };
    assert_eq!((estimate_thousands("text"), estimate_thousands("url")), (100, 2));
}

#[test]
fn estimates_repeated_text_once() {
    let chat = "data: {\"id\":\"long-and-not-billed\",\"choices\":[{\"delta\":{\"content\":\"12345\"}}]}\n\n".repeat(3);
    let responses = "data: {\"delta\":\"1234\"}\n\ndata: {\"delta\":\"5678\"}\n\ndata: {\"text\":\"12345678\"}\n\n";
    assert_eq!(
        [&*chat, responses].map(|stream| feed_in_chunks(ModelResponseParser::default(), stream, 5).estimate_tokens()),
        [6, 2]
    );
}

#[test]
fn parses_openai_search_count_from_stream() {
    let response = r#"{"tool_usage":{"web_search":{"num_requests":2}},"usage":{"input_tokens":3}}"#;
    let parser = feed_in_chunks(ModelResponseParser::default(), &format!("data: {{\"response\":{response}}}\n\n"), 5);
    assert_eq!(parser.usage_accumulator().usage().map(|usage| (usage.input, usage.web_searches)), Some((3, 2)));
}

#[test]
fn response_is_complete_only_after_final_usage() {
    let usage = r#""usage":{"input_tokens":3,"output_tokens":4}"#;
    for (prefix, suffix) in [
        (format!("data: {{\"type\":\"response.completed\",\"response\":{{{usage}}}"), "}"),
        (format!("data: {{{usage}}}\n\ndata: {{\"type\":\"message_stop\""), "}"),
        (format!("data: {{{usage}}}\n\ndata: [DONE"), "]"),
        (format!("{{{usage}"), "}"),
        // This stream has a malformed event, a comment, and an event that spans several lines.
        (format!("data: {{\"a\":\"\n\n: {{\"\r\rdata: {{\r\ndata:{usage}}}\r\n\r\ndata: [DONE"), "]"),
    ] {
        let before = feed_in_chunks(ModelResponseParser::default(), &prefix, 3);
        assert!(!before.is_complete(), "{prefix}");
        let after = feed_in_chunks(before, suffix, 1);
        assert!(after.is_complete() && after.usage_accumulator().usage().unwrap().total_tokens() == 7, "{prefix}");
    }
}

fn arbitrary_event() -> impl Strategy<Value = Value> {
    let text = r#"(\\|"|\{|\}|,|:|\n|"usage":\{"output_tokens":9\}|data: |é){0,12}"#;
    (text, "[a-c]{0,2}", 0..50u32, 0..50u32, 0..5usize).prop_map(|(text, model, input, output, wrapper_index)| {
        let payload =
            json!({ "text": text, "model": model, "usage": { "input_tokens": input, "output_tokens": output } });
        match ["message", "response", "choices"].get(wrapper_index) {
            Some(wrapper) => json!({ "before": [text, {}], *wrapper: payload, "after": { "model": "no" } }),
            None => payload,
        }
    })
}

proptest! {
    #![proptest_config(build_proptest_config(256))]

    #[test]
    fn chunked_stream_matches_parsed_events(
        events in prop::collection::vec(arbitrary_event(), 1..5),
        chunk_bytes in 1..200usize,
        eol in "\n|\r\n|\r",
        is_single_value: bool,
    ) {
        let events = if is_single_value { &events[..1] } else { &events[..] };
        let text: String = if is_single_value {
            format!("{:#}", events[0])
        } else {
            events.iter().map(|event| format!("event: x{eol}data: {event}{eol}{eol}")).collect()
        };
        let mut parsed = UsageAccumulator::default();
        for event in events {
            parsed.record_event(event);
        }
        let meter = |accumulator| ModelRegistry::default().meter_call(accumulator, None, TokenEstimate::default());
        let parser = feed_in_chunks(ModelResponseParser::default(), &text, chunk_bytes);
        prop_assert_eq!(meter(parser.usage_accumulator()), meter(&parsed));
    }

    #[test]
    fn chunk_size_does_not_affect_invalid_input(
        noise in r#"([{}\[\]",:\\ \n]|data:|"model"|"usage"|"text"|message|1){0,60}"#,
        chunk_bytes in 1..9usize,
    ) {
        let parse = |chunk_bytes| {
            let request = feed_in_chunks(ModelRequestParser::new(false), &noise, chunk_bytes);
            let response = feed_in_chunks(ModelResponseParser::default(), &noise, chunk_bytes);
            let response_model = response.usage_accumulator().model().cloned();
            (request.model().cloned(), request.is_complete(), response.estimate_tokens(), response_model)
        };
        prop_assert_eq!(parse(chunk_bytes), parse(usize::MAX));
    }
}
