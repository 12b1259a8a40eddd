//! Tests of the verdicts on files and URLs.

use super::*;
use crate::FileAccessMode::{Read, Write};

#[track_caller]
fn assert_file_verdicts(policy_toml: &str, table: &[(FileAccessMode, &str, &str)]) {
    let fixture = GuardFixture::new();
    for &(operation, path, expected) in table {
        let verdict = check_intent(
            &parse_policy(policy_toml),
            &fixture.context,
            &GuardIntent::File { path: path.into(), operation },
        );
        assert_eq!(format_verdict(&verdict), expected, "{operation:?} {path}");
    }
}

#[test]
fn default_policy_allows_project_except_secrets_and_settings() {
    assert_file_verdicts(
        "",
        &[
            (Write, "new/deep/file.rs", "allow"),
            (Write, ".env.example", "allow"),
            (Write, "/tmp/scratch.txt", "allow"),
            (Read, "../other/a", "allow"),
            (Read, ".github/workflows/ci.yml", "allow"),
            (Read, "src/../.ENV", "block file_denied"),
            (Read, "settings", "block file_denied"),
            (Read, "outside/../../.ssh/config", "block file_denied"),
            (Write, ".github/workflows/ci.yml", "ask file_approval"),
            (Write, ".git/hooks/pre-commit", "ask file_approval"),
            (Write, "missing/../../other/a", "ask file_not_allowed"),
            (Write, "outside/new", "ask file_not_allowed"),
            (Write, "dangling", "ask file_not_allowed"),
            (Write, "../app-2/a", "ask file_not_allowed"),
            (Write, "loop/a", "ask path_unknown"),
            (Write, "a\0b", "ask path_unknown"),
            (Write, "/etc/hosts", "block system_file"),
        ],
    );
}

#[test]
fn protects_sentinel_and_hook_files_under_any_policy() {
    assert_file_verdicts(
        "filesystem = { deny = [], approval_write = [], allow_write = ['/**'] }\nwallet.key_file = '/keys/w'",
        &[
            (Write, ".env", "allow"),
            (Write, "/etc/hosts", "allow"),
            (Write, "~/.local/share/sentinel/sentinel.toml", "block sentinel_file"),
            (Read, "~/.local/share/sentinel/admin.token", "block sentinel_file"),
            (Read, "/keys/w", "block sentinel_file"),
            (Write, ".sentinel/log.jsonl", "block sentinel_file"),
            (Read, ".sentinel/log.jsonl", "allow"),
            (Write, ".sentinel/cache/sources", "ask sentinel_file"),
            (Write, ".claude/settings.json", "ask hook_settings"),
            (Write, "~/.claude/settings.json", "ask hook_settings"),
            (Write, "shared.json", "ask hook_settings"),
        ],
    );
}

#[test]
fn policy_restricts_reads_and_writes() {
    assert_file_verdicts(
        "filesystem = { allow_read = ['./**'], allow_write = ['src/**'], allow_temp = false }",
        &[
            (Write, "src/a.rs", "allow"),
            (Write, "README.md", "ask file_not_allowed"),
            (Write, "/tmp/scratch.txt", "ask file_not_allowed"),
            (Read, "outside/a", "ask file_not_allowed"),
        ],
    );
}

#[test]
fn classifies_addresses_without_network_access() {
    let fixture = GuardFixture::new();
    let policy = parse_policy("network.hosts.'db.localhost' = '127.0.0.1'");
    for (url, expected) in [
        ("https://docs.example/a?b", "allow"),
        ("docs.example:8443", "allow"),
        ("db.localhost", "allow"),
        ("http://localhost:3000", "block private_address"),
        ("http://0x7f.1/", "block private_address"),
        ("http://metadata.google.internal/", "block private_address"),
        ("http://", "ask host_unknown"),
    ] {
        assert_eq!(
            format_verdict(&check_intent(&policy, &fixture.context, &GuardIntent::Url(url.into()))),
            expected,
            "{url}"
        );
    }
}
