//! Tests of policy overrides from environment variables.

use proptest::prelude::*;
use sentinel_core::{
    policy::EnforcementMode,
    testing::{parse_host, parse_usd},
};
use sentinel_test_util::build_proptest_config;

use super::*;
use crate::{PolicyFile, ResolvedConfig};

/// Loads the policy `text` with `variables`, which has one `NAME=VALUE` per line.
fn load_with_variables(text: &str, variables: &str) -> Result<ResolvedConfig, String> {
    let pairs = variables.lines().filter_map(|line| line.trim_start().split_once('='));
    let overrides = PolicyOverrides::from_variables(pairs.map(|(name, value)| (name.into(), value.into())));
    PolicyFile { overrides, ..PolicyFile::from_path("p.toml".into()) }
        .resolve_config(text)
        .map_err(|error| error.to_string())
}

#[test]
fn parses_value_as_the_type_of_its_key() {
    let text = "[payments]\nmax_daily = 9\nmax_per_request = 3\n[agents.Web-Bot]\ntoken_file = 'absent'\nmax_daily = 1";
    let variables = r#"SENTINEL__MODE=monitor
        SENTINEL__PAYMENTS__MAX_DAILY=0.10
        SENTINEL__payments__approval_above="0.07"
        SENTINEL__PAYMENTS__ROUTE_SCORE__BLOCK_BELOW=12
        SENTINEL__PAYMENTS__TRUSTED_DOMAINS=a.test, b.test,
        SENTINEL__NETWORK__DENIED_DOMAINS=["c.test"]
        SENTINEL__NETWORK__BLOCK_UNKNOWN=true
        SENTINEL__NETWORK__HOSTS={ "seller.test" = "127.0.0.1:1" }
        SENTINEL__AGENTS__WEB_BOT__TOKEN=123456
        SENTINEL__AGENTS__NEW__TOKEN=true,false
        SENTINEL_HOME=/elsewhere
        SENTINEL_LEDGER_PORT=tcp://10.0.0.1:5432"#;
    let Policy { mode, payments, network, agents, source_path, .. } =
        load_with_variables(text, variables).unwrap().policy;
    assert_eq!((mode, source_path), (EnforcementMode::Monitor, Some("p.toml".into())));
    assert_eq!(
        [payments.max_daily, payments.approval_above, payments.max_per_request],
        ["0.1", "0.07", "3"].map(parse_usd)
    );
    assert_eq!((payments.route_score.block_below.to_string(), payments.trusted_domains.len()), ("12".into(), 2));
    assert!(
        payments.trusted_domains.matches_host(&parse_host("b.test"))
            && network.denied_domains.matches_host(&parse_host("c.test"))
    );
    assert!(network.block_unknown && network.hosts.get(&parse_host("seller.test")).is_some());
    let agents =
        agents.iter().map(|(name, agent)| (name.as_str(), agent.token.as_ref().unwrap().expose(), agent.max_daily));
    assert_eq!(agents.collect::<Vec<_>>(), [("Web-Bot", "123456", Some(parse_usd("1"))), ("new", "true,false", None)]);
}

#[test]
fn error_names_variable_and_omits_secrets() {
    for (variable, expected) in [
        ("SENTINEL__PAYMENTS__MAX_DAYLY=1", "unknown key `max_dayly`; did you mean `max_daily`?"),
        ("SENTINEL__PAYMENT__MAX_DAILY=1", "did you mean `payments`?"),
        ("SENTINEL__PAYMENTS__MAX_DAILY=1,5", "is not an amount"),
        ("SENTINEL__PAYMENTS__MAX_DAILY= ", "it is empty"),
        ("SENTINEL__PAYMENTS__MAX_DAILY__USD=1", "expected an amount"),
        ("SENTINEL__PAYMENTS__=1", "expected a name like"),
        ("SENTINEL__PAYMENTS__ROUTE_SCORE__BLOCK_BELOW=101", "101 is not a score"),
        ("SENTINEL__NETWORK__BLOCK_UNKNOWN=yes", "expected a boolean"),
        ("SENTINEL__NETWORK__TUNNEL=https://a.test", "is not a host"),
        ("SENTINEL__COMMANDS__BLOCKED=[rm, ls]", "expected a list in brackets"),
        ("SENTINEL__AGENTS__TYPO__MAX_DAILY=1", "agents.typo: an agent needs a token"),
        ("SENTINEL__AGENTS__A=987654", "expected a table"),
        ("SENTINEL__ALERTS__WEBHOOK=chat.test/987654", "expected a URL"),
        ("SENTINEL__ALERTS__WEBHOOK=http://chat.test/987654", "in cleartext"),
        ("SENTINEL__ALERTS__WEBHOOK_FILE=absent", "cannot read absent"),
        ("SENTINEL_PAYMENTS_MAX_DAILY=1", "did you mean SENTINEL__PAYMENTS__MAX_DAILY?"),
        ("SENTINEL_AGENTS__A__TOKEN=987654", "did you mean SENTINEL__AGENTS__A__TOKEN?"),
        ("SENTINEL_ALERTS_WEBHOOK=987654", "did you mean SENTINEL__ALERTS__WEBHOOK?"),
    ] {
        let error = load_with_variables("", variable).expect_err(variable);
        let name = variable.split('=').next().unwrap();
        assert!(error.starts_with(&format!("{name}: ")) && error.contains(expected), "{variable}\n{error}");
        assert!(!error.contains("987654"), "{error}");
    }
    assert!(load_with_variables("\nmodus = 1", "SENTINEL__MODE=monitor").unwrap_err().starts_with("p.toml:2: modus"));
    let conflicting_result = load_with_variables("", "SENTINEL__AGENTS__A__TOKEN=t\nSENTINEL__AGENTS__A__TOKEN_FILE=f");
    assert!(conflicting_result.unwrap_err().contains("set only one of"));
}

#[test]
fn loads_ledger_url_despite_other_errors() {
    let variables = [("SENTINEL__LEDGER__URL", "postgres://me@db.test/books"), ("SENTINEL__TYPO", "1")];
    let overrides = PolicyOverrides::from_variables(variables.map(|(name, value)| (name.into(), value.into())));
    let policy = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&policy, "# The defaults.").unwrap();
    let file = PolicyFile { overrides, ..PolicyFile::from_path(policy.path().into()) };
    assert_eq!(file.load_ledger_url().unwrap().unwrap().to_string(), "postgres://db.test:5432/books");
}

#[test]
fn referenced_variable_is_not_a_misspelling() {
    let overrides = PolicyOverrides::from_variables([("SENTINEL_ALERTS_WEBHOOK".into(), "https://chat.test/".into())]);
    assert!(overrides.reject_misspelled_names(&["SENTINEL_ALERTS_WEBHOOK".into()]).is_ok());
}

#[test]
fn every_documented_key_accepts_its_example() {
    fn list_leaf_values(name: &str, value: &Value) -> Vec<(String, Value)> {
        let has_addressable_keys =
            |table: &&Table| table.keys().all(|key| to_variable_segment(key).to_lowercase() == *key);
        let Some(table) = value.as_table().filter(has_addressable_keys) else {
            return vec![(name.into(), value.clone())];
        };
        table
            .iter()
            .flat_map(|(key, value)| list_leaf_values(&format!("{name}__{}", to_variable_segment(key)), value))
            .collect()
    }
    let examples = list_leaf_values("SENTINEL", &uncomment_policy_examples().parse::<Table>().unwrap().into());
    assert!(examples.len() > 50);
    for (name, value) in examples {
        let text = value.as_str().map_or(value.to_string(), String::from);
        assert_eq!(parse_override_value(&name, &text.into()), Ok(value), "{name}");
    }
}

proptest! {
    #![proptest_config(build_proptest_config(256))]

    #[test]
    fn parses_amount_exactly(dollars in 0..u64::MAX, micros in 0..1_000_000u32) {
        let amount = format!("{dollars}.{micros:06}");
        let config = load_with_variables("", &format!("SENTINEL__PAYMENTS__MAX_DAILY={amount}")).unwrap();
        prop_assert_eq!(config.policy.payments.max_daily, parse_usd(&amount));
    }

    #[test]
    fn variable_is_accepted_or_named_in_the_error(
        name in "SENTINEL__((PAYMENTS|NETWORK|AGENTS|MODE|ROUTES|UNKNOWN|MAX_DAILY|TOKEN|HOSTS|0|é)?_{0,3}){0,4}",
        value in r#"[\[\]{}'",=.a-c0-9 é]{0,12}"#,
    ) {
        let error = load_with_variables("payments.max_daily = 1", &format!("{name}={value}")).err();
        prop_assert!(error.as_ref().is_none_or(|error| error.starts_with(&name)), "{error:?}");
    }
}
