//! Tests of `sentinel artifact` against a mock service on loopback.

use base64::{Engine, prelude::BASE64_STANDARD};
use http::Response;
use serde_json::{Value, json};

use super::*;
use crate::support::origin::{MockOrigin, OriginProtocol, build_full_body};

const WATERMARKED_TEXT: &str = "a\u{200b}b";
const CLEAN_ARGS: [&str; 5] = ["clean", "docs/a.md", "--confirm-authorized", "--output", "b.md"];

/// Starts a service that finds and removes zero-width spaces. A path prefix selects a failure mode.
async fn start_service() -> MockOrigin {
    MockOrigin::start_with_handler(OriginProtocol::Plaintext, |request| {
        let body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
        let text =
            String::from_utf8(BASE64_STANDARD.decode(body["file"].as_str().unwrap_or_default()).unwrap()).unwrap();
        let findings: Vec<_> = text.matches('\u{200b}').map(|_| "zero width\x1b[2J").collect();
        let response_body = match request.uri().path() {
            "/health" => json!({ "ok": true, "version": "1.2" }),
            "/capabilities" => json!({ "tools": { "text": true } }),
            "/inspect" => json!({ "ok": true, "report": { "findings": findings } }),
            "/clean" => json!({ "cleaned": BASE64_STANDARD.encode(text.replace('\u{200b}', "")), "report": {} }),
            "/declines/clean" => json!({ "ok": false, "error": "unknown format" }),
            "/garbles/clean" => json!({ "cleaned": "?" }),
            _ => {
                return Response::builder().status(307).header("location", "/clean").body(build_full_body("")).unwrap();
            }
        };
        Response::new(build_full_body(response_body.to_string()))
    })
    .await
}

fn run_artifact(project: &TestProject, url: &str, args: &[&str]) -> CommandOutput {
    let mut command = project.build_command(&[&["artifact"], args, &["--service-url", url]].concat());
    CommandOutput::capture(command.env("WATERMARKS_SERVER_API_KEY", "throwaway"))
}

#[tokio::test(flavor = "multi_thread")]
async fn inspects_and_cleans_into_copy_without_logging() {
    let service = start_service().await;
    let project = TestProject::with_files(&[("docs/a.md", WATERMARKED_TEXT)]);
    let url = format!("http://{}", service.address);

    let probe = run_artifact(&project, &url, &["probe", "--json"]).assert_exit_code(0).parse_json();
    assert_eq!(probe, json!({ "version": "1.2", "capabilities": { "tools": { "text": true } }, "evidence": false }));
    let stdout = run_artifact(&project, &url, &["inspect", "docs/a.md"]).assert_exit_code(2).stdout;
    assert!(stdout.contains(r"zero width\u{1b}[2J"));
    run_artifact(&project, &url, &CLEAN_ARGS).assert_exit_code(0);
    assert_eq!([project.read_file("docs/a.md"), project.read_file("b.md")], [WATERMARKED_TEXT, "ab"]);
    run_artifact(&project, &url, &["inspect", "b.md"]).assert_exit_code(0);

    let clean_request = &service.received_requests()[2];
    assert_eq!(serde_json::from_slice::<Value>(clean_request.body()).unwrap()["name"], "a.md");
    assert_eq!(clean_request.headers()["authorization"], "Bearer throwaway");
    assert!(!project.file_path(".sentinel").exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn clean_writes_nothing_if_in_place_unconfirmed_or_service_fails() {
    let service = start_service().await;
    let project = TestProject::with_files(&[("docs/a.md", WATERMARKED_TEXT), (".env", "")]);
    project.run_shell("ln -s docs/a.md link; ln -s absent dangling");
    let url = format!("http://{}", service.address);
    let before = snapshot_files(&project);

    for output in ["docs/a.md", "link", "dangling"] {
        assert!(
            run_artifact(&project, &url, &[&CLEAN_ARGS[..4], &[output]].concat())
                .assert_exit_code(1)
                .stderr
                .contains("in place")
        );
    }

    assert!(
        run_artifact(&project, &url, &["clean", "docs/a.md", "--output", "b.md"])
            .assert_exit_code(1)
            .stderr
            .contains("confirm")
    );
    assert!(run_artifact(&project, &url, &["inspect", ".env"]).assert_exit_code(1).stderr.contains("denied"));
    assert!(service.received_requests().is_empty());

    for (path, expected_error) in [("declines", "unknown format"), ("garbles", "base64"), ("moves", "HTTP 307")] {
        let stderr = run_artifact(&project, &format!("{url}/{path}/"), &CLEAN_ARGS).assert_exit_code(1).stderr;
        assert!(stderr.contains(expected_error), "{expected_error}");
    }

    assert_eq!(snapshot_files(&project), before);
}

#[tokio::test(flavor = "multi_thread")]
async fn remote_service_requires_both_consent_flags() {
    let service = start_service().await;
    let project = TestProject::with_files(&[("a.md", "plain")]);
    let policy = format!("network.hosts.'service.test' = '{}'", service.address);
    fs::write(project.home.file_path("sentinel.toml"), policy).unwrap();
    let run_inspect = |flags: &[&str]| {
        let mut command = project.build_command(&[&["artifact", "inspect", "a.md"], flags].concat());
        CommandOutput::capture(command.env("WATERMARKS_SERVICE_URL", "http://service.test"))
    };

    assert!(run_inspect(&["--acknowledge-data-upload"]).assert_exit_code(1).stderr.contains("--allow-remote"));
    assert!(run_inspect(&["--allow-remote"]).assert_exit_code(1).stderr.contains("--acknowledge-data-upload"));
    assert!(service.received_requests().is_empty());
    run_inspect(&["--allow-remote", "--acknowledge-data-upload"]).assert_exit_code(0);
}
