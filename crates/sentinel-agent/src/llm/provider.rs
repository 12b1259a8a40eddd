//! Selects the providers that the environment configures. Each API key is stored with the only URL that may receive it.

use sentinel_core::{
    model::{EffortLevel, ModelApi, ModelName, ModelProvider},
    policy::{SecretString, SecretUrl},
    route::circuit_breaker::CircuitBreaker,
};
use sentinel_util::text::{find_closest_match, quote_untrusted};

use super::{LlmError, ProviderConnector};

/// The user's choice of provider and model.
#[derive(Clone, Copy, Default)]
pub struct ProviderPreference<'a> {
    /// The name of the provider to try first.
    pub provider: Option<&'a str>,
    /// Overrides the first provider's model at every effort level.
    pub model: Option<&'a ModelName>,
    /// Whether to use only the first provider.
    pub no_fallback: bool,
}

/// A provider that is ready to be called.
pub(crate) struct ConfiguredProvider {
    /// The provider's definition, with any base URL override applied.
    provider: ModelProvider,
    /// The user's model override, which applies at every effort level.
    model: Option<ModelName>,
    api_key: Option<SecretString>,
    /// The endpoint that receives requests.
    pub url: SecretUrl,
    pub circuit_breaker: CircuitBreaker,
}

/// Returns the configured providers in the order in which to try them. `get_env_var` reads an environment variable.
pub(crate) fn select_providers(
    known_providers: &[ModelProvider],
    preference: ProviderPreference,
    connector: &ProviderConnector,
    get_env_var: impl Fn(&str) -> Option<String>,
) -> Result<Vec<ConfiguredProvider>, LlmError> {
    let get_env_var = |name: &str| Some(get_env_var(name)?.trim().to_owned()).filter(|value| !value.is_empty());
    let preferred = preference.provider.map(|name| find_provider(known_providers, name)).transpose()?;
    let mut selected = Vec::new();
    for provider in preferred.into_iter().chain(known_providers.iter().filter(|provider| Some(*provider) != preferred))
    {
        match ConfiguredProvider::new(provider, connector, get_env_var)? {
            Some(configured) => selected.push(configured),
            None if Some(provider) == preferred => {
                let key_variable = provider.key_env.as_deref().unwrap_or_default();
                return Err(LlmError::Setup(format!("{} is not set up; set {key_variable}", provider.name)));
            }
            None => {}
        }
        if preference.no_fallback && !selected.is_empty() {
            break;
        }
    }

    let Some(first_provider) = selected.first_mut() else {
        let key_variables: Vec<_> = known_providers.iter().filter_map(|provider| provider.key_env.as_deref()).collect();
        return Err(LlmError::NoProvider(key_variables.join(", ")));
    };
    first_provider.model = preference.model.cloned();
    Ok(selected)
}

/// Returns the provider called `name`, ignoring case. The error suggests a similar name.
pub fn find_provider<'a>(known_providers: &'a [ModelProvider], name: &str) -> Result<&'a ModelProvider, LlmError> {
    known_providers.iter().find(|provider| provider.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
        let names: Vec<_> = known_providers.iter().map(|provider| provider.name.as_str()).collect();
        let suggestion = find_closest_match(name, names.iter().copied());
        let hint = suggestion
            .map_or(format!("there are {}", names.join(", ")), |suggestion| format!("did you mean {suggestion}?"));
        LlmError::Setup(format!("there is no provider named {}; {hint}", quote_untrusted(name)))
    })
}

impl ConfiguredProvider {
    /// Configures `provider` from the environment, or returns `None` if its key is missing. Errors never include a key
    /// or URL.
    fn new(
        provider: &ModelProvider,
        connector: &ProviderConnector,
        get_env_var: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, LlmError> {
        let url_variable = provider.name.to_uppercase().replace('-', "_") + "_BASE_URL";
        let url_override = get_env_var(&url_variable);
        let key = provider.key_env.as_deref().and_then(&get_env_var);
        let base_url = url_override.as_deref().unwrap_or(&provider.base_url).trim_end_matches('/').to_owned();
        let path = if provider.api == ModelApi::Anthropic { "/v1/messages" } else { "/chat/completions" };
        let url = format!("{base_url}{path}").parse::<SecretUrl>().ok();
        let url = url.filter(|url| url.credentials.is_none() && !base_url.contains(['?', '#']));
        let url = url.ok_or_else(|| {
            LlmError::Setup(format!("{url_variable} must start with http:// or https://, with no password or query"))
        })?;
        let is_unencrypted_remote = connector.network.is_spoofable(&url.origin);
        let is_local = url.origin.host().is_localhost() || !(url.origin.is_tls || is_unencrypted_remote);
        if key.is_none() && provider.key_env.is_some() && !is_local {
            return Ok(None);
        }

        if let Some((name, key)) = provider.key_env.as_ref().zip(key.as_ref()) {
            if !key.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(LlmError::Setup(format!(
                    "{name} contains a space or another character that is invalid in an API key"
                )));
            }
            if is_unencrypted_remote {
                return Err(LlmError::Setup(format!(
                    "{name} would be sent over the internet unencrypted; use an https base URL"
                )));
            }
        }

        let mut provider = provider.clone();
        provider.base_url = base_url;
        Ok(Some(Self {
            provider,
            model: None,
            api_key: key.map(SecretString::new),
            url,
            circuit_breaker: CircuitBreaker::default(),
        }))
    }

    pub(crate) fn name(&self) -> &str {
        &self.provider.name
    }

    pub(crate) fn api(&self) -> ModelApi {
        self.provider.api
    }

    pub(crate) fn base_url(&self) -> &str {
        &self.provider.base_url
    }

    pub(crate) fn model(&self, effort: EffortLevel) -> &ModelName {
        self.model.as_ref().unwrap_or_else(|| self.provider.select_model(effort))
    }

    pub(crate) fn api_key(&self) -> Option<&str> {
        self.api_key.as_ref().map(SecretString::expose)
    }
}

#[cfg(test)]
mod tests {
    use sentinel_core::model::ModelRegistry;

    use super::*;

    #[test]
    fn rejects_api_key_for_public_http_url() {
        let models = ModelRegistry::default();
        let get_setup_error = |url: &str| {
            let variables = [("OPENAI_API_KEY", "throwaway"), ("OPENAI_BASE_URL", url)];
            let get_env_var = |name: &str| Some(variables.iter().find(|(key, _)| *key == name)?.1.to_owned());
            select_providers(
                models.providers(),
                ProviderPreference::default(),
                &ProviderConnector::default(),
                get_env_var,
            )
            .err()
            .map(|error| error.to_string())
        };

        assert!(get_setup_error("http://models.example/v1").unwrap().contains("unencrypted"));
        assert_eq!(
            ["https://models.example/v1/", "http://10.0.0.2:8080", "http://localhost"].map(get_setup_error),
            [None, None, None]
        );
    }
}
