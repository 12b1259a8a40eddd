//! The `[models]` table: the providers and prices of `config/models.toml`, with the policy's overrides applied.

use std::{collections::BTreeMap, sync::LazyLock};

use sentinel_util::text::quote_untrusted;
use serde::{Deserialize, Serialize};
use url::Url;

use super::{ModelName, ModelPrice};
use crate::{host::HostPort, money::Usd};

/// Parsed on first use, so that commands that call no model start faster.
static BUILT_IN_CONFIG: LazyLock<RawModelsConfig> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../config/models.toml")).expect("the built-in model table is valid")
});
static BUILT_IN_PROVIDERS: LazyLock<Vec<ModelProvider>> =
    LazyLock::new(|| RawModelsConfig::default().resolve_providers().expect("the built-in providers are valid"));

/// The model providers, prices and global model budget.
#[derive(Debug, Default, Deserialize)]
#[serde(try_from = "RawModelsConfig")]
pub struct ModelRegistry {
    /// The limit on the model calls of all agents in a UTC day.
    pub max_daily: Option<Usd>,
    /// The resolved providers, or `None` if the policy overrides none.
    providers: Option<Vec<ModelProvider>>,
    /// The prices from the policy, by lowercase model name.
    prices: BTreeMap<String, ModelPrice>,
}

/// A model API server, with the model to use at each effort level.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelProvider {
    /// The provider's key in `[models.providers]`.
    pub name: String,
    /// The protocol that the provider implements.
    pub api: ModelApi,
    /// The base URL as the provider's SDK expects it, without a trailing slash.
    pub base_url: String,
    /// The environment variable that contains the API key, or `None` if the server requires no key.
    pub key_env: Option<String>,
    /// The model for [`EffortLevel::High`].
    high: ModelName,
    /// The model for [`EffortLevel::Medium`].
    medium: ModelName,
    /// The model for [`EffortLevel::Low`].
    low: ModelName,
}

/// The protocol of a model provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ModelApi {
    /// The Anthropic Messages API.
    Anthropic,
    /// An OpenAI-compatible API.
    OpenAi,
}

/// The capability tier that selects one of a provider's models.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "clap would print variant docs in --help")]
pub enum EffortLevel {
    Low,
    Medium,
    High,
}

impl ModelRegistry {
    /// Returns the providers in order of preference.
    pub fn providers(&self) -> &[ModelProvider] {
        self.providers.as_ref().unwrap_or_else(|| &BUILT_IN_PROVIDERS)
    }

    /// Returns whether `endpoint` is the host and port of a provider.
    pub fn is_provider_endpoint(&self, endpoint: &HostPort) -> bool {
        self.providers().iter().any(|provider| parse_base_url_endpoint(&provider.base_url).as_ref() == Some(endpoint))
    }

    /// Returns the price of `model`. The policy's prices take precedence over built-in ones. Within each, a dated name
    /// takes precedence over the name without its date.
    pub(crate) fn find_price(&self, model: &ModelName) -> Option<&ModelPrice> {
        let lookup_names =
            || [model.as_str()].into_iter().chain(model.strip_date_suffix()).map(str::to_ascii_lowercase);
        let find_built_in_price = |name: String| BUILT_IN_CONFIG.prices.get(&name.parse().ok()?);
        lookup_names().find_map(|name| self.prices.get(&name)).or_else(|| lookup_names().find_map(find_built_in_price))
    }
}

impl ModelProvider {
    /// Returns the model to use for `effort`.
    pub fn select_model(&self, effort: EffortLevel) -> &ModelName {
        match effort {
            EffortLevel::Low => &self.low,
            EffortLevel::Medium => &self.medium,
            EffortLevel::High => &self.high,
        }
    }
}

/// Returns the host and port of `base_url`, or `None` unless it is an HTTP URL without credentials, query or fragment.
fn parse_base_url_endpoint(base_url: &str) -> Option<HostPort> {
    let url = Url::parse(base_url).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
    let has_only_origin_and_path =
        url.username().is_empty() && url.password().or(url.query()).or(url.fragment()).is_none();
    if !has_only_origin_and_path {
        return None;
    }
    HostPort::parse(url.host_str()?, url.port_or_known_default()).ok()
}

/// The `[models]` table as written.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RawModelsConfig {
    max_daily: Option<Usd>,
    /// The provider names in order of preference.
    order: Vec<String>,
    providers: BTreeMap<String, RawProviderConfig>,
    prices: BTreeMap<ModelName, ModelPrice>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RawProviderConfig {
    api: Option<ModelApi>,
    base_url: Option<String>,
    key_env: Option<String>,
    /// The default for each effort level that is not set.
    model: Option<ModelName>,
    high: Option<ModelName>,
    medium: Option<ModelName>,
    low: Option<ModelName>,
}

/// The reason that the `[models]` table is invalid.
#[derive(Debug, thiserror::Error)]
pub enum ModelConfigError {
    /// This model name occurs twice, ignoring case.
    #[error("{0} has two prices, under names that differ only in case")]
    DuplicatePrice(ModelName),
    /// The provider with this name is invalid, for this reason.
    #[error("the provider {} {}", quote_untrusted(.0), .1)]
    InvalidProvider(String, ProviderConfigError),
}

/// The reason that a provider's settings are invalid. Each message follows the provider's name.
#[derive(Debug, thiserror::Error)]
pub enum ProviderConfigError {
    /// The provider is listed in `order` but is not defined.
    #[error("is in `order`, and has no table")]
    MissingTable,
    /// `base_url` is not set.
    #[error("needs a base_url")]
    MissingBaseUrl,
    /// `base_url` is not an HTTP URL, or has a password or a query.
    #[error("needs a base_url that starts with http:// or https://, with no password or query")]
    InvalidBaseUrl,
    /// One of the three effort levels has no model.
    #[error("needs a model, or one each for high, medium and low")]
    MissingModel,
}

impl TryFrom<RawModelsConfig> for ModelRegistry {
    type Error = ModelConfigError;

    fn try_from(raw_config: RawModelsConfig) -> Result<Self, ModelConfigError> {
        let has_overrides = !raw_config.order.is_empty() || !raw_config.providers.is_empty();
        let providers = if has_overrides { Some(raw_config.resolve_providers()?) } else { None };

        let mut prices = BTreeMap::new();
        for (name, price) in raw_config.prices {
            if prices.insert(name.as_str().to_ascii_lowercase(), price).is_some() {
                return Err(ModelConfigError::DuplicatePrice(name));
            }
        }
        Ok(Self { max_daily: raw_config.max_daily, providers, prices })
    }
}

impl RawModelsConfig {
    /// Returns the providers in `order`, then the remaining built-in ones, then the remaining ones from the policy.
    fn resolve_providers(&self) -> Result<Vec<ModelProvider>, ModelConfigError> {
        let mut providers: Vec<ModelProvider> = Vec::new();
        for name in self.order.iter().chain(&BUILT_IN_CONFIG.order).chain(self.providers.keys()) {
            if providers.iter().all(|provider| provider.name != *name) {
                providers.push(
                    self.resolve_provider(name)
                        .map_err(|reason| ModelConfigError::InvalidProvider(name.clone(), reason))?,
                );
            }
        }
        Ok(providers)
    }

    /// Merges the policy's settings for the provider `name` over the built-in ones.
    fn resolve_provider(&self, name: &str) -> Result<ModelProvider, ProviderConfigError> {
        let iter_config_layers = || self.providers.get(name).into_iter().chain(BUILT_IN_CONFIG.providers.get(name));
        iter_config_layers().next().ok_or(ProviderConfigError::MissingTable)?;
        let base_url = iter_config_layers()
            .find_map(|layer| layer.base_url.as_deref())
            .ok_or(ProviderConfigError::MissingBaseUrl)?;
        parse_base_url_endpoint(base_url).ok_or(ProviderConfigError::InvalidBaseUrl)?;
        let resolve_model = |level: fn(&RawProviderConfig) -> &Option<ModelName>| {
            let model = iter_config_layers().find_map(|layer| level(layer).clone().or_else(|| layer.model.clone()));
            model.ok_or(ProviderConfigError::MissingModel)
        };
        Ok(ModelProvider {
            name: name.to_owned(),
            api: iter_config_layers().find_map(|layer| layer.api).unwrap_or(ModelApi::OpenAi),
            base_url: base_url.trim().trim_end_matches('/').to_owned(),
            key_env: iter_config_layers()
                .find_map(|layer| layer.key_env.clone())
                .filter(|variable| !variable.is_empty()),
            high: resolve_model(|layer| &layer.high)?,
            medium: resolve_model(|layer| &layer.medium)?,
            low: resolve_model(|layer| &layer.low)?,
        })
    }
}
