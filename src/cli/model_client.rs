//! Creates language model clients whose usage is recorded, inside or outside a run.

use std::env;

use anyhow::Result;
use jiff::Timestamp;
use sentinel_agent::llm::{LlmClient, ModelAccounting, ProviderConnector, ProviderPreference};
use sentinel_core::{
    model::{MeteredCall, ModelCallUsage, ModelName, ModelProvider},
    refusal::Refusal,
};
use sentinel_ledger::{JobLabel, Principal};
use sentinel_net::transport::BoxError;
use sentinel_run::{control::ControlRequest, query::ReportQuery};

use crate::cli::context::CommandContext;

/// The `SENTINEL_` variables that hold only a path, and so are not secret.
const PATH_VARIABLES: [&str; 3] = ["SENTINEL_HOME", "SENTINEL_POLICY", "SENTINEL_PROJECT"];

impl CommandContext {
    /// Creates a client whose calls are recorded under the project and `command_name`.
    ///
    /// Fails with `LlmError::NoProvider` if no provider is configured.
    pub(crate) fn create_model_client(
        &self,
        command_name: &str,
        preference: ProviderPreference,
    ) -> Result<LlmClient<'_>> {
        let connector = if self.is_inside_run() {
            ProviderConnector::default()
        } else {
            let config = self.policy.load_config()?;
            ProviderConnector { network: config.policy.network, extra_roots: config.extra_roots }
        };
        let accounting =
            LedgerAccounting { context: self, job: JobLabel::new(&self.open_project()?.root, command_name) };
        Ok(LlmClient::new(&self.list_model_providers()?, preference, connector, accounting)?)
    }

    /// Lists the environment variables that may hold secrets. Inside a run they have already been removed.
    pub(crate) fn list_secret_variables(&self) -> Result<Vec<String>> {
        if self.is_inside_run() {
            return Ok(Vec::new());
        }
        let sentinel_variables = env::vars_os()
            .filter_map(|(name, _)| name.into_string().ok())
            .filter(|name| name.starts_with("SENTINEL_") && !PATH_VARIABLES.contains(&name.as_str()));
        Ok(sentinel_variables.chain(self.policy.load_config()?.secret_variables).collect())
    }

    /// Lists the model providers in the policy.
    pub(crate) fn list_model_providers(&self) -> Result<Vec<ModelProvider>> {
        if self.is_inside_run() {
            return self.run_query(ReportQuery::Providers);
        }
        Ok(self.policy.load_policy()?.models.providers().into())
    }
}

/// Checks budgets and records usage in the ledger, or through the enclosing run.
struct LedgerAccounting<'a> {
    context: &'a CommandContext,
    job: JobLabel,
}

impl LedgerAccounting<'_> {
    fn record_call(&self, usage: ModelCallUsage) -> Result<MeteredCall> {
        if let Some(parent_run) = &self.context.parent_run {
            return Ok(parent_run
                .connect_blocking()?
                .send_request(ControlRequest::RecordModelCall(Box::new(usage)))?);
        }
        let call = usage.calculate_cost(&self.context.policy.load_policy()?.models);
        if !usage.is_metered_by_proxy {
            self.context.write_ledger(|transaction| {
                transaction.record_model_call(&Principal::default(), &self.job, &call, Timestamp::now())
            })?;
        }
        Ok(call)
    }
}

impl ModelAccounting for LedgerAccounting<'_> {
    fn check_budget(&self, model: &ModelName) -> Result<Option<Refusal>, BoxError> {
        Ok(self.context.run_query(ReportQuery::ModelCall(model.clone()))?)
    }

    fn record_usage(&self, usage: ModelCallUsage) -> Result<MeteredCall, BoxError> {
        Ok(self.record_call(usage)?)
    }
}
