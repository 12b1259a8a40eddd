//! Tests of loading and editing policy files.

use sentinel_core::testing::{parse_host, parse_usd};

use super::*;

fn write_policy_file(text: impl AsRef<[u8]>) -> (tempfile::TempDir, PolicyFile) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("p.toml");
    fs::write(&path, text).unwrap();
    (directory, PolicyFile::from_path(path))
}

fn get_load_error(text: impl AsRef<[u8]>) -> String {
    let (directory, file) = write_policy_file(text);
    file.load_config().unwrap_err().to_string().replace(&format!("{}/", directory.path().display()), "")
}

#[test]
fn default_policy_file_matches_built_in_defaults() {
    let (_directory, file) = write_policy_file(DEFAULT_POLICY);
    let documented = file.resolve_config(DEFAULT_POLICY).unwrap().policy;
    let default = Policy::default();
    assert_eq!(
        (documented.mode, documented.network, documented.payments),
        (default.mode, default.network, default.payments)
    );
    assert_eq!(
        (documented.commands, documented.filesystem, documented.mcp),
        (default.commands, default.filesystem, default.mcp)
    );
}

#[test]
fn loads_every_documented_example() {
    let (_directory, file) = write_policy_file(overrides::uncomment_policy_examples());
    let policy = file.load_policy().unwrap();
    assert_eq!((policy.agents.len(), policy.assets.custom_asset_count(), policy.network.hosts.len()), (1, 1, 1));
}

#[test]
fn error_names_file_line_and_key() {
    for (text, expected) in [
        (
            "\n[payments]\nmax_dayly = 1",
            "p.toml:3: payments.max_dayly: unknown key `max_dayly`; did you mean `max_daily`?",
        ),
        ("mode = 'Monitor'", "p.toml:1: mode: unknown value `Monitor`; did you mean `monitor`?"),
        ("[payments.unknown]\nmax_daily = -1", "p.toml:2: payments.unknown.max_daily: \"-1\" is not an amount"),
        ("[payments]\nmax_daily = nan", "p.toml:2: payments.max_daily: \"NaN\" is not an amount"),
        ("[payments]\nmax_validity = 60", "p.toml:2: payments.max_validity: 60 is not a duration"),
        ("[payments]\nmax_daily = 1\nmax_daily = 9", "p.toml:3: max_daily: duplicate key"),
        ("[payments]\n\nmax_daily = $5", "p.toml:3: max_daily: "),
        (
            "[network]\ntunnel = [\n'a.com',\n'https://b.com']",
            "p.toml:4: network.tunnel[1]: \"https://b.com\" is not a host",
        ),
        ("payments.route_score.block_below = 101", "p.toml:1: payments.route_score.block_below: 101 is not a score"),
        ("\n[agents.a]\nmax_daily = 1", "p.toml:2: agents.a: an agent needs a token"),
        ("[agents.a]\ntoken = 'x'\ntoken_env = 'Y'", "p.toml:1: agents.a: set only one of"),
        ("[agents.a]\ntoken_env = 'NOT_SET_0'", "p.toml:2: agents.a.token_env: the variable NOT_SET_0 is not set"),
        ("[network]\nextra_roots = ['no.pem']", "p.toml:2: network.extra_roots: cannot read no.pem"),
        ("[network]\nextra_roots = ['p.toml']", "p.toml:2: network.extra_roots: p.toml holds no PEM certificate"),
    ] {
        let error = get_load_error(text);
        assert!(error.starts_with(expected), "{text}\n{error}");
    }
    assert!(get_load_error(b"\xff\xfem\0o\0").contains("UTF-8"));
}

#[test]
fn error_omits_secrets() {
    for text in [
        "agents.a = '987654'",
        "http://u:987654@a?b=c",
        "agents.a.token = 987654",
        "agents.a.token = '987654",
        "network.parent_proxy = 'ftp://u:987654@a'",
    ] {
        assert!(!get_load_error(text).contains("987654"), "{text}");
    }
}

#[test]
fn accepts_byte_order_mark_and_crlf() {
    let (directory, file) =
        write_policy_file("\u{feff}[payments]\r\n\r\nmax_daily = 0.10\r\n[agents.a]\r\ntoken_file = 't'\r\n");
    fs::write(directory.path().join("t"), "\u{feff}sesame\r\n").unwrap();
    let policy = file.load_config().unwrap().policy;
    assert_eq!(policy.payments.max_daily, parse_usd("0.1"));
    assert!(policy.agents.values().all(|agent| agent.token.as_ref().unwrap().matches(b"sesame")));
}

#[test]
fn only_optional_policy_may_be_missing() {
    let (directory, _) = write_policy_file("");
    let path = directory.path().join("absent.toml");
    assert!(PolicyFile { is_required: false, ..PolicyFile::from_path(path.clone()) }.load_config().is_ok());
    assert!(PolicyFile::from_path(path).load_config().is_err());
}

#[test]
fn adding_trusted_domain_preserves_comments_and_defaults() {
    for text in ["# mine\n", "# mine\npayments = { max_daily = 1 }\n", &format!("# mine\n{DEFAULT_POLICY}")] {
        let (_directory, file) = write_policy_file(text);
        edit::add_trusted_domain(&file, &parse_host("new.test")).unwrap();
        let trusted = file.load_policy().unwrap().payments.trusted_domains;
        assert!(
            trusted.matches_host(&parse_host("new.test")) && trusted.matches_host(&parse_host("api.exa.ai")),
            "{text}"
        );
        assert!(file.read_contents().unwrap().unwrap().contains("# mine\n"));
    }
}
