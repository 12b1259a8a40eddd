//! Records HTTP responses from the proxy and the admin port.

use super::recorder::Recorder;
use crate::support::x402::TestResponse;

/// Records a refusal or a failure under its code.
pub(crate) fn record_proxy_error(recorder: &mut Recorder, response: &TestResponse) {
    record_response(recorder, &format!("proxy {}", response.outcome_code()), response);
}

/// Records the status, the content type, sentinel's own headers, and the shape of a JSON body or the columns of a CSV.
pub(crate) fn record_response(recorder: &mut Recorder, label: &str, response: &TestResponse) {
    recorder.record_line(label, &format!("status {}", response.status));
    for (name, value) in &response.headers {
        if name == "content-type" || name.as_str().starts_with("sentinel-") {
            recorder.record_line(label, &format!("header {name}: {}", value.to_str().unwrap()));
        }
    }
    let body = String::from_utf8_lossy(&response.body);
    match response.headers.get("content-type").map(|value| value.to_str().unwrap()) {
        Some(media_type) if media_type.contains("json") => recorder.record_json_stream(label, &body),
        Some(media_type) if media_type.contains("csv") => recorder.record_line(label, body.lines().next().unwrap()),
        _ => {}
    }
}
