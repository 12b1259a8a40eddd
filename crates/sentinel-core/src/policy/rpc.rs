//! The `[rpc]` table: the RPC node of each network. A node's URL may contain an API key, so no message includes it.

use std::{path::PathBuf, str::FromStr};

use sentinel_util::text::quote_untrusted;
use serde::Deserialize;
use toml::Value;

use super::{SecretString, network::encode_basic_credentials};
use crate::{
    asset::{AssetRegistry, is_solana_network, parse_evm_chain_id, to_caip2},
    host::{HostPort, HttpOrigin},
};

/// The `[rpc]` table.
#[derive(Debug, Default, Deserialize)]
#[serde(try_from = "Value")]
pub struct RpcConfig {
    /// The nodes, at most one per network.
    pub nodes: Vec<RpcNode>,
}

/// The RPC node of one network.
#[derive(Debug, Default)]
pub struct RpcNode {
    /// The network name as written in the policy.
    pub config_key: String,
    /// The network's CAIP-2 identifier.
    pub network: String,
    /// The EVM chain ID, or `None` for a Solana cluster.
    pub chain_id: Option<u64>,
    /// The node's URL. Secret resolution fills it from `url_env` or `url_file`.
    pub url: Option<SecretUrl>,
    /// The environment variable that contains the URL.
    pub url_env: Option<String>,
    /// The file that contains the URL.
    pub url_file: Option<PathBuf>,
}

impl RpcConfig {
    /// Returns the node for the CAIP-2 `network`.
    pub fn find_node(&self, network: &str) -> Option<&RpcNode> {
        self.nodes.iter().find(|node| node.network == network)
    }

    /// Returns the nodes of EVM chains, which are the only ones that payments are reconciled against.
    pub fn list_evm_nodes(&self) -> impl Iterator<Item = &RpcNode> {
        self.nodes.iter().filter(|node| node.chain_id.is_some())
    }
}

/// The reason that the `[rpc]` table is invalid.
#[derive(Debug, thiserror::Error)]
pub enum RpcConfigError {
    /// The value is not a table.
    #[error("expected a table of networks and their URLs")]
    NotATable,
    /// The entry with this key is invalid, for this reason.
    #[error("{}: {}", quote_untrusted(.0), .1)]
    InvalidNode(String, RpcNodeError),
    /// These two keys name the same network.
    #[error("{} and {} are the same network", quote_untrusted(.0), quote_untrusted(.1))]
    DuplicateNetwork(String, String),
}

/// The reason that one entry of the `[rpc]` table is invalid.
#[derive(Debug, thiserror::Error)]
pub enum RpcNodeError {
    /// The key is not a supported network.
    #[error("expected an EVM network or a Solana cluster, such as \"eip155:8453\", \"base\" or \"solana\"")]
    UnknownNetwork,
    /// The value is neither a string nor a table with one source of the URL.
    #[error("expected a URL in quotes, {{ url_env = \"NAME\" }} or {{ url_file = \"FILE\" }}")]
    InvalidSource,
    /// The URL is invalid, for this reason.
    #[error("{0}")]
    InvalidUrl(InvalidSecretUrl),
}

impl TryFrom<Value> for RpcConfig {
    type Error = RpcConfigError;

    fn try_from(value: Value) -> Result<Self, RpcConfigError> {
        let Value::Table(table) = value else { return Err(RpcConfigError::NotATable) };
        let mut rpc = Self::default();
        for (key, source) in table {
            let node =
                RpcNode::from_toml(&key, source).map_err(|reason| RpcConfigError::InvalidNode(key.clone(), reason))?;
            if let Some(existing) = rpc.find_node(&node.network) {
                return Err(RpcConfigError::DuplicateNetwork(existing.config_key.clone(), key));
            }
            rpc.nodes.push(node);
        }
        Ok(rpc)
    }
}

impl RpcNode {
    /// Parses the entry for the network `key`. `source` is a URL, or a table with exactly one of `url`, `url_env` and
    /// `url_file`.
    fn from_toml(key: &str, source: Value) -> Result<Self, RpcNodeError> {
        let network = to_caip2(key).to_owned();
        let chain_id = parse_evm_chain_id(&network);
        let is_solana_cluster =
            is_solana_network(&network) && AssetRegistry::default().iter_by_network(&network).next().is_some();
        if chain_id.is_none() && !is_solana_cluster {
            return Err(RpcNodeError::UnknownNetwork);
        }
        let mut node = Self { config_key: key.to_owned(), network, chain_id, ..Self::default() };
        let (source_key, text) = match &source {
            Value::Table(table) if table.len() == 1 => table
                .iter()
                .next()
                .map(|(source_key, text)| (source_key.as_str(), text))
                .ok_or(RpcNodeError::InvalidSource)?,
            url => ("url", url),
        };
        match (source_key, text.as_str().ok_or(RpcNodeError::InvalidSource)?) {
            ("url", url) => node.url = Some(url.parse().map_err(RpcNodeError::InvalidUrl)?),
            ("url_env", name) => node.url_env = Some(name.into()),
            ("url_file", path) => node.url_file = Some(path.into()),
            _ => return Err(RpcNodeError::InvalidSource),
        }
        Ok(node)
    }
}

/// An HTTP URL whose path, query and credentials print as redacted.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct SecretUrl {
    /// The scheme, host and port.
    pub origin: HttpOrigin,
    /// The path and the query.
    pub path_and_query: SecretString,
    /// The value of `Authorization`.
    pub credentials: Option<SecretString>,
}

/// The text is not an HTTP or HTTPS URL. The message never includes the text, which may contain an API key.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected a URL like https://node.example/path")]
pub struct InvalidSecretUrl;

impl FromStr for SecretUrl {
    type Err = InvalidSecretUrl;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = url::Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or(InvalidSecretUrl)?;
        let host = url.host_str().and_then(|host| host.parse().ok()).ok_or(InvalidSecretUrl)?;
        let is_tls = url.scheme() == "https";
        Ok(Self {
            origin: HttpOrigin {
                endpoint: HostPort { host, port: url.port().unwrap_or(HttpOrigin::default_port(is_tls)) },
                is_tls,
            },
            path_and_query: SecretString::new(&url[url::Position::BeforePath..url::Position::AfterQuery]),
            credentials: encode_basic_credentials(&url),
        })
    }
}

impl TryFrom<String> for SecretUrl {
    type Error = InvalidSecretUrl;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sentinel_test_util::build_proptest_config;

    use crate::policy::Policy;

    const SAMPLE_RPC_TABLE: &str = "'eip155:10' = { url_env = 'NODE' }\nbase = 'https://a.test:8545/v2/KEY'";

    #[test]
    fn rpc_errors_omit_the_url() {
        for (text, expected) in [
            ("rpc = 'https://a.test/KEY'", "a table of networks"),
            ("rpc.base = 'wss://a.test/KEY'", "expected a URL like"),
            ("rpc.base = ['https://a.test/KEY']", "a URL in quotes"),
            ("rpc.base.uri = 'https://a.test/KEY'", "url_env"),
            ("rpc.bitcoin = 'https://a.test/KEY'", "an EVM network or a Solana cluster"),
            ("rpc.'solana:mainnet' = 'https://a.test/KEY'", "an EVM network or a Solana cluster"),
            ("rpc = { base = 'https://a.test/KEY', 'eip155:8453' = 'https://a.test/KEY' }", "the same network"),
        ] {
            let error = toml::from_str::<Policy>(text).unwrap_err();
            assert!(error.message().contains(expected) && !error.message().contains("KEY"), "{error}");
        }
    }

    proptest! {
        #![proptest_config(build_proptest_config(512))]

        #[test]
        fn parses_url_and_redacts_its_key(
            is_tls: bool,
            has_login: bool,
            host in "[a-w]{1,8}\\.test",
            port in proptest::option::of(1..=u16::MAX),
            target in "(/[a-z0-9]{1,4}){0,2}/KEY(\\?[a-z]=KEY)?",
        ) {
            let scheme = if is_tls { "https" } else { "http" };
            let login = if has_login { "me:KEY@" } else { "" };
            let written_port = port.map(|port| format!(":{port}")).unwrap_or_default();
            let text = format!("rpc.base = '{scheme}://{login}{host}{written_port}{target}#part'");
            let rpc = toml::from_str::<Policy>(&text).unwrap().rpc;
            let url = rpc.find_node("eip155:8453").unwrap().url.as_ref().unwrap();
            prop_assert_eq!((url.origin.is_tls, url.origin.host().to_string()), (is_tls, host));
            prop_assert_eq!(url.origin.endpoint.port, port.unwrap_or(if is_tls { 443 } else { 80 }));
            prop_assert_eq!((url.path_and_query.expose(), url.credentials.is_some()), (&*target, has_login));
            let debug_output = format!("{rpc:?}");
            prop_assert!(!debug_output.contains("KEY"), "{debug_output}");
        }

        #[test]
        fn mutated_table_has_one_source_or_is_rejected(
            start in 0..SAMPLE_RPC_TABLE.len(),
            length in 0..6usize,
            filler in r#"[\[\]{}'",:=.@/\\0-9é\n-]{0,3}"#,
        ) {
            let mut mutated_table = SAMPLE_RPC_TABLE.to_owned();
            mutated_table.replace_range(start..(start + length).min(SAMPLE_RPC_TABLE.len()), &filler);
            match toml::from_str::<Policy>(&format!("[rpc]\n{mutated_table}")) {
                Ok(policy) => for node in &policy.rpc.nodes {
                    let sources = [node.url.is_some(), node.url_env.is_some(), node.url_file.is_some()];
                    prop_assert_eq!(sources.into_iter().filter(|is_set| *is_set).count(), 1);
                    prop_assert_eq!(&node.network, &format!("eip155:{}", node.chain_id.unwrap()));
                },
                Err(error) => prop_assert!(!error.message().contains("KEY"), "{error}"),
            }
        }
    }
}
