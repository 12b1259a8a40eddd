//! Validates the scanner's SARIF output against the 2.1.0 schema from Microsoft's SARIF tools.

use crate::{
    harness::environment::{InteropEnvironment, SENTINEL_BINARY},
    support::binary::CommandOutput,
};

const SCHEMA_PATH: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/sarif-schema/lib/schemas/sarif-2.1.0-rtm.5.json");
const VALIDATION_SCRIPT: &str = "import json, sys, jsonschema
schema, log = (json.load(open(name)) for name in sys.argv[1:])
jsonschema.validate(log, schema, format_checker=jsonschema.FormatChecker(['uri', 'uri-reference']))";

#[test]
fn report_is_valid_sarif_with_and_without_findings() {
    let environment = InteropEnvironment::new();
    let validate_sarif = |log: &str| {
        environment.write_file("log.json", log);
        CommandOutput::capture(&mut environment.build_command(&[
            "python",
            "-c",
            VALIDATION_SCRIPT,
            SCHEMA_PATH,
            "log.json",
        ]))
    };
    validate_sarif(&environment.run(&[SENTINEL_BINARY, "scan", "--sarif"]).stdout).assert_exit_code(0);

    environment.write_file("a b/é #1?.sh", format!("chmod 777 a\nT=ghp_{}", "aB3".repeat(12)));
    environment.write_file(".env", "");
    environment.write_file("package.json", r#"{"postinstall": "echo {0} [a](1)"}"#);
    environment.write_file("README.md", "Seamless");
    environment.write_file("huge", "a".repeat(33 << 20));
    let scan = environment.run(&[SENTINEL_BINARY, "scan", "--sarif", "--prose", "--fail-on", "none"]);

    let run = &scan.parse_json()["runs"][0];
    assert_eq!(run["results"].as_array().unwrap().len(), 5);
    assert_eq!(run["invocations"][0]["toolExecutionNotifications"].as_array().unwrap().len(), 1);
    validate_sarif(&scan.stdout).assert_exit_code(0);

    // The validator must reject an invalid level, and a path that is not a URI.
    validate_sarif(&scan.stdout.replace("\"note\"", "\"low\"")).assert_exit_code(1);
    validate_sarif(&scan.stdout.replace("%20", " ")).assert_exit_code(1);
}
