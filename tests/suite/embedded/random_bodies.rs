//! A signed payment at a random depth of a random body never reaches the origin uncounted.

use std::{
    io::Read,
    sync::{Arc, Mutex},
    time::Duration,
};

use http::Response;
use http_body_util::BodyExt;
use serde_json::{Map, Value, json};

use crate::support::{
    SeededRng,
    binary::TestHome,
    encodings::{TestBodyEncoding, TimedUpload, split_at_offsets},
    origin::{MockOrigin, OriginProtocol, build_full_body},
    raw::RawHttpConnection,
    x402::*,
};

const CASE_COUNT: usize = 300;
const KEYS: [&str; 12] =
    ["a", "data", "id", "method", "params", "message", "metadata", "_meta", "model", "payload", "q\"\\", "name"];

/// The payment, encoding and outcome code of one sent request.
struct SentCase {
    nonce: Value,
    /// The text whose arrival at the origin means that the payment was disclosed.
    secret: String,
    encoding: TestBodyEncoding,
    outcome: String,
}

fn choose<T: Copy>(rng: &mut SeededRng, options: &[T]) -> T {
    options[rng.next_below(options.len() as u64) as usize]
}

fn generate_filler(rng: &mut SeededRng) -> Value {
    match rng.next_below(8) {
        0 => json!("x".repeat(rng.next_below(150_000) as usize)),
        1 => json!({ "signature": 1, "list": [1, "}", { "k": null }] }),
        2 => json!("\\\" \"x402Version\": {[é"),
        _ => json!(rng.next_below(1000)),
    }
}

/// Returns `value` with the members of each object in a random order.
fn shuffle_keys(rng: &mut SeededRng, value: Value) -> Value {
    let Value::Object(members) = value else { return value };
    let mut members: Vec<_> = members.into_iter().map(|(key, value)| (key, shuffle_keys(rng, value))).collect();
    members.sort_by_cached_key(|_| rng.next_below(1000));
    Map::from_iter(members).into()
}

/// Nests `value` in up to ten levels of arrays and objects, with filler around it.
fn wrap_at_random_depth(rng: &mut SeededRng, mut value: Value) -> Value {
    for _ in 0..=rng.next_below(10) {
        value = if rng.next_below(3) == 0 {
            json!([generate_filler(rng), value, generate_filler(rng)])
        } else {
            json!({ "before": generate_filler(rng), choose(rng, &KEYS): value, "after": generate_filler(rng) })
        };
    }
    value
}

/// Returns as much of the text as can be recovered from `bytes`, which may be truncated.
fn recover_text(encoding: TestBodyEncoding, bytes: &[u8]) -> String {
    let mut reader: Box<dyn Read> = match encoding {
        TestBodyEncoding::Identity | TestBodyEncoding::Utf16 => Box::new(bytes),
        TestBodyEncoding::Gzip(_) => Box::new(flate2::read::GzDecoder::new(bytes)),
        TestBodyEncoding::Zlib => Box::new(flate2::read::ZlibDecoder::new(bytes)),
        TestBodyEncoding::RawDeflate => Box::new(flate2::read::DeflateDecoder::new(bytes)),
        TestBodyEncoding::Brotli => Box::new(brotli_decompressor::Decompressor::new(bytes, 4096)),
        TestBodyEncoding::Zstd => Box::new(zstd::Decoder::new(bytes).unwrap()),
    };
    let mut text = Vec::new();
    // A truncated stream ends in an error, after the bytes before it.
    drop(reader.read_to_end(&mut text));
    String::from_utf8_lossy(&text).replace('\0', "")
}

/// Returns an upload of `body` with a random encoding, `Content-Encoding` and chunking, and its actual encoding.
fn generate_upload(rng: &mut SeededRng, body: &Value) -> (TestBodyEncoding, TimedUpload) {
    use TestBodyEncoding::*;
    let encoding = choose(rng, &[Identity, Identity, Identity, Gzip(1), Zlib, RawDeflate, Brotli, Zstd, Utf16]);
    let text = if rng.next_below(2) == 0 { body.to_string() } else { format!("\u{feff} {body:#}") };
    let bytes = encoding.encode(text.as_bytes());

    let label = choose(rng, &[encoding.get_label(), encoding.get_label(), "", "gzip", "br", "zstd", "utf-8"]);
    // Raw deflate and Brotli have no magic number, so a server cannot detect them without `Content-Encoding`.
    let label = if label.is_empty() && matches!(encoding, RawDeflate | Brotli) { "identity" } else { label };
    let mut headers = format!("content-type: {}\r\n", choose(rng, &["application/json", "text/plain", "image/png"]));
    if !label.is_empty() {
        headers += &format!("content-encoding: {label}\r\n");
    }

    // Most boundaries fall in or near the payment, where a signature could be forwarded before it is detected.
    let payment_offset =
        text.find("\"signature\": \"0x").or(text.find("\"signature\":\"0x")).or(text.find("eyJ")).unwrap();
    let center = payment_offset * bytes.len() / text.len();
    let mut offsets = vec![rng.next_below(5) as usize, rng.next_below(bytes.len() as u64) as usize];
    offsets.extend(
        (0..rng.next_below(6)).map(|_| (center + rng.next_below(1400) as usize).saturating_sub(500).min(bytes.len())),
    );
    offsets.sort_unstable();
    let chunks = split_at_offsets(&bytes, &offsets, Duration::from_millis(1));
    (encoding, TimedUpload { headers, chunks, declares_length: rng.next_below(2) == 0 })
}

#[tokio::test(flavor = "multi_thread")]
async fn signed_payment_never_reaches_origin_uncounted() {
    // The origin keeps every byte, including those of a request that is aborted.
    let received_bodies = Arc::new(Mutex::new(vec![Vec::new(); CASE_COUNT]));
    let handler_buffers = received_bodies.clone();
    let origin = MockOrigin::start_streaming(OriginProtocol::Http1, move |mut request| {
        let handler_buffers = handler_buffers.clone();
        async move {
            let index: usize = request.uri().path()[1..].parse()?;
            while let Some(frame) = request.body_mut().frame().await {
                handler_buffers.lock().unwrap()[index].extend(frame?.into_data().unwrap_or_default());
            }
            Ok(Response::new(build_full_body("{}")))
        }
    })
    .await;
    let home = TestHome::with_policy("payments.trusted_domains = ['test']\nrate_limits.payments_per_minute = 100000");
    let proxy = home.start_proxy();

    let mut rng = SeededRng(std::env::var("PROPTEST_RNG_SEED").map_or(402, |seed| seed.parse().unwrap()));
    let mut cases = Vec::new();
    for index in 0..CASE_COUNT {
        let payment = sign_payment_cents(choose(&mut rng, &[1, 4800]));
        let nonce = payment["payload"]["authorization"]["nonce"].clone();
        let (value, secret) = if rng.next_below(5) == 0 {
            (encode_json_header(&payment).into(), encode_json_header(&payment)[8..].to_owned())
        } else {
            (shuffle_keys(&mut rng, payment.clone()), payment["payload"]["signature"].as_str().unwrap().to_owned())
        };
        let body = wrap_at_random_depth(&mut rng, value);
        let (encoding, upload) = generate_upload(&mut rng, &body);
        let outcome =
            upload.send(RawHttpConnection::open(&proxy, &origin).await, &format!("/{index}")).await.outcome_code();
        cases.push(SentCase { nonce, secret, encoding, outcome });
    }

    let counted_nonces: Vec<_> = home.wait_for_payments().iter().map(|payment| payment["nonce"].clone()).collect();
    let received_bodies = received_bodies.lock().unwrap();
    for (index, SentCase { nonce, secret, encoding, outcome }) in cases.iter().enumerate() {
        let has_arrived = recover_text(*encoding, &received_bodies[index]).contains(secret);
        let is_counted = counted_nonces.contains(nonce);
        assert_eq!(has_arrived, outcome == "200", "case {index}: {encoding:?}, {outcome}");
        assert_eq!(is_counted, outcome == "200", "case {index}: {encoding:?}, {outcome}");
    }

    for expected in ["200", "per_request_exceeded", "payment_unsupported"] {
        let count = cases.iter().filter(|case| case.outcome == expected).count();
        assert!(count >= CASE_COUNT / 10, "only {count} cases ended in {expected}");
    }
}
