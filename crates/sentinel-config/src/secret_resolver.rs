//! Resolves the secrets and certificates that a policy references in environment variables and files.

use std::{
    env,
    path::{Path, PathBuf},
};

use rustls::pki_types::CertificateDer;
use sentinel_core::{
    payment::signing::{SolanaSigner, WalletKeys},
    policy::{AlertConfig, LedgerConfig, LedgerUrl, NetworkPolicy, Policy, SecretString, WalletConfig},
};

use crate::{ConfigError, ResolvedConfig, keys, parse::TomlDocument, parse_certificates, read_text};

/// Fills in the secrets of `policy`, and loads its wallet keys and root certificates. Errors refer to lines of
/// `document`.
pub(crate) fn resolve_secrets(mut policy: Policy, document: TomlDocument) -> Result<ResolvedConfig, ConfigError> {
    let mut resolver = SecretResolver::new(document);
    resolver.resolve_agent_tokens(&mut policy)?;
    resolver.resolve_rpc_urls(&mut policy)?;
    resolver.resolve_route_secrets(&mut policy)?;
    resolver.resolve_webhook(&mut policy)?;
    policy.ledger.url = resolver.resolve_ledger_url(&policy.ledger)?;
    resolver.resolve_parent_proxy(&mut policy.network)?;
    let wallet = policy.wallet.as_ref().map(|wallet| resolver.load_wallet_keys(wallet)).transpose()?;
    let secret_files = std::mem::take(&mut resolver.files);

    let extra_roots = resolver.load_extra_roots(&policy.network)?;
    let mut root_certificate_files = resolver.files;
    root_certificate_files.extend(policy.ledger.url.as_ref().and_then(|url| url.root_certificates_file.clone()));

    Ok(ResolvedConfig {
        policy,
        extra_roots,
        wallet,
        secret_files,
        root_certificate_files,
        secret_variables: resolver.variables,
    })
}

/// Reads secrets, and records each file and variable that it reads.
pub(crate) struct SecretResolver<'a> {
    document: TomlDocument<'a>,
    files: Vec<PathBuf>,
    variables: Vec<String>,
}

impl<'a> SecretResolver<'a> {
    pub(crate) fn new(document: TomlDocument<'a>) -> Self {
        Self { document, files: Vec::new(), variables: Vec::new() }
    }

    fn resolve_agent_tokens(&mut self, policy: &mut Policy) -> Result<(), ConfigError> {
        for (name, agent) in &mut policy.agents {
            let table = ["agents", name.as_str()];
            if let Some(token) =
                self.resolve_secret(&table, "token", agent.token.is_some(), &agent.token_env, &agent.token_file)?
            {
                agent.token = Some(SecretString::new(token));
            }
            if agent.token.as_ref().is_none_or(|token| token.expose().is_empty()) {
                let message = "an agent needs a token, token_env or token_file that is not empty";
                return Err(self.document.build_error(&table, message));
            }
        }
        Ok(())
    }

    fn resolve_rpc_urls(&mut self, policy: &mut Policy) -> Result<(), ConfigError> {
        for node in &mut policy.rpc.nodes {
            let table = ["rpc", node.config_key.as_str()];
            if let Some(url) = self.resolve_secret(&table, "url", node.url.is_some(), &node.url_env, &node.url_file)? {
                node.url = Some(url.parse().map_err(|error| self.document.build_error(&table, error))?);
            }
        }
        Ok(())
    }

    fn resolve_route_secrets(&mut self, policy: &mut Policy) -> Result<(), ConfigError> {
        for (route_index, route) in policy.routes.groups.iter_mut().enumerate() {
            for (endpoint_index, endpoint) in route.endpoints.iter_mut().enumerate() {
                let table = ["routes", &route_index.to_string(), "endpoints", &endpoint_index.to_string()];
                let is_inline = endpoint.secret.is_some();
                if let Some(secret) =
                    self.resolve_secret(&table, "secret", is_inline, &endpoint.secret_env, &endpoint.secret_file)?
                {
                    endpoint.secret = Some(SecretString::new(secret));
                }
                if endpoint.secret.is_some() && policy.network.is_spoofable(&endpoint.origin) {
                    let message = "its secret would be sent over the internet in cleartext; use https";
                    return Err(self.document.build_error(&table, message));
                }
                endpoint.build_credential_header().map_err(|reason| self.document.build_error(&table, reason))?;
            }
        }
        Ok(())
    }

    fn resolve_webhook(&mut self, policy: &mut Policy) -> Result<(), ConfigError> {
        let AlertConfig { webhook, webhook_env, webhook_file } = &mut policy.alerts;
        if let Some(url) = self.resolve_secret(&["alerts"], "webhook", webhook.is_some(), webhook_env, webhook_file)? {
            *webhook = Some(url.parse().map_err(|error| self.document.build_error(&["alerts"], error))?);
        }
        if webhook.as_ref().is_some_and(|url| policy.network.is_spoofable(&url.origin)) {
            let hint = "use https, or list a host of your own network in network.allow_private";
            let message = format!("the webhook's URL would be sent in cleartext; {hint}");
            return Err(self.document.build_error(&["alerts"], message));
        }
        Ok(())
    }

    fn resolve_parent_proxy(&mut self, network: &mut NetworkPolicy) -> Result<(), ConfigError> {
        let NetworkPolicy { parent_proxy, parent_proxy_env: variable, parent_proxy_file: file, .. } = network;
        if let Some(url) = self.resolve_secret(&["network"], "parent_proxy", parent_proxy.is_some(), variable, file)? {
            let key = if variable.is_some() { "parent_proxy_env" } else { "parent_proxy_file" };
            *parent_proxy = Some(url.parse().map_err(|error| self.document.build_error(&["network", key], error))?);
        }
        Ok(())
    }

    fn load_extra_roots(&mut self, network: &NetworkPolicy) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
        let key = ["network", "extra_roots"];
        let mut roots = Vec::new();
        for path in &network.extra_roots {
            let certificates = parse_certificates(&self.read_file(&key, path)?)
                .map_err(|error| self.document.build_error(&key, format!("{} {error}", path.display())))?;
            roots.extend(certificates);
        }
        Ok(roots)
    }

    /// Returns the secret from `variable` or `file`, which are the `KEY_env` and `KEY_file` settings of `key` in
    /// `table`, or `None` if neither is set. Fails if more than one source is set, counting `is_inline`.
    fn resolve_secret(
        &mut self,
        table: &[&str],
        key: &str,
        is_inline: bool,
        variable: &Option<String>,
        file: &Option<PathBuf>,
    ) -> Result<Option<String>, ConfigError> {
        let env_key = format!("{key}_env");
        let file_key = format!("{key}_file");
        self.variables.extend(variable.clone());
        let secret = match (is_inline, variable, file) {
            (_, None, None) => return Ok(None),
            (false, Some(variable), None) => self.read_variable(&[table, &[&env_key]].concat(), variable)?,
            (false, None, Some(file)) => self.read_secret_file(&[table, &[&file_key]].concat(), file)?,
            _ => {
                return Err(self
                    .document
                    .build_error(table, format!("set only one of {key}, {env_key} and {file_key}")));
            }
        };
        Ok(Some(secret.trim().to_owned()))
    }

    /// Reads `variable`. The error quotes it only if it looks like a name, since it may be a misplaced secret.
    fn read_variable(&self, key: &[&str], variable: &str) -> Result<String, ConfigError> {
        if let Ok(value) = env::var(variable) {
            return Ok(value);
        }
        let is_name = !keys::is_key_text(variable)
            && !variable.starts_with(|first: char| first.is_ascii_digit())
            && variable.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if !is_name {
            return Err(self.document.build_error(key, "expected the name of a variable, and not the secret itself"));
        }
        Err(self.document.build_error(key, format!("the variable {variable} is not set")))
    }

    /// Reads the file at `path`, unless `path` looks like a misplaced secret, which a read error would quote.
    fn read_secret_file(&mut self, key: &[&str], path: &Path) -> Result<String, ConfigError> {
        let path_text = path.to_string_lossy();
        if path_text.contains("://") || keys::is_key_text(&path_text) {
            return Err(self.document.build_error(key, "expected the path of a file, and not the secret itself"));
        }
        self.read_file(key, path)
    }

    /// Returns the ledger's URL, with the path of its root certificates resolved against the policy's directory.
    pub(crate) fn resolve_ledger_url(&mut self, ledger: &LedgerConfig) -> Result<Option<LedgerUrl>, ConfigError> {
        let url_text =
            self.resolve_secret(&["ledger"], "url", ledger.url.is_some(), &ledger.url_env, &ledger.url_file)?;
        let mut url = match url_text {
            Some(text) => Some(text.parse().map_err(|error| self.document.build_error(&["ledger"], error))?),
            None => ledger.url.clone(),
        };
        if let Some(LedgerUrl { root_certificates_file: Some(path), .. }) = &mut url {
            *path = self.resolve_path(path);
        }
        Ok(url)
    }

    fn load_wallet_keys(&mut self, wallet: &WalletConfig) -> Result<WalletKeys, ConfigError> {
        let key = self.resolve_secret(&["wallet"], "key", false, &wallet.key_env, &wallet.key_file)?;
        let password =
            self.resolve_secret(&["wallet"], "password", false, &wallet.password_env, &wallet.password_file)?;
        let solana_key =
            self.resolve_secret(&["wallet"], "solana_key", false, &wallet.solana_key_env, &wallet.solana_key_file)?;
        let solana_source = if wallet.solana_key_env.is_some() { "solana_key_env" } else { "solana_key_file" };
        let solana_signer = solana_key
            .map(|text| keys::parse_solana_seed(&text))
            .transpose()
            .map_err(|error| self.document.build_error(&["wallet", solana_source], error))?;
        let solana_signer = solana_signer.as_ref().map(SolanaSigner::from_seed);
        let document = self.document;
        let build_error = |message: &str| document.build_error(&["wallet"], message);
        let evm = match (key, &wallet.keystore, password) {
            (None, None, None) if solana_signer.is_some() => {
                return Ok(WalletKeys { evm: None, solana: solana_signer });
            }
            (None, None, None) => {
                return Err(build_error("set key_env, key_file, keystore, solana_key_env or solana_key_file"));
            }
            (Some(key), None, None) => keys::parse_hex_signer(&key),
            (None, Some(keystore), Some(password)) => {
                // Reading the file records it as a secret file, and reports an I/O error with its cause.
                self.read_file(&["wallet", "keystore"], keystore)?;
                keys::decrypt_keystore(&self.resolve_path(keystore), &password)
            }
            _ => {
                return Err(build_error(
                    "set key_env or key_file, or else keystore with password_env or password_file",
                ));
            }
        };
        let evm = evm.map_err(|error| document.build_error(&["wallet"], error))?;
        Ok(WalletKeys { evm: Some(evm), solana: solana_signer })
    }

    /// Reads and records the file at `path`, which is the value of `key`.
    fn read_file(&mut self, key: &[&str], path: &Path) -> Result<String, ConfigError> {
        let path = self.resolve_path(path);
        self.files.push(path.clone());
        read_text(&path).map_err(|cause| self.document.build_error(key, ConfigError::Read { path, cause }))
    }

    /// Resolves `path` against the directory of the policy file.
    fn resolve_path(&self, path: &Path) -> PathBuf {
        self.document.path.parent().unwrap_or(Path::new("")).join(path)
    }
}
