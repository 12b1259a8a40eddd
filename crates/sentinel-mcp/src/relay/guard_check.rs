//! Checks the inferred intents of a request against the guards. The strictest verdict applies.

use std::cell::LazyCell;

use sentinel_core::{policy::EnforcementMode, refusal::PolicyDecision};
use sentinel_guard::{ExecutionContext, GuardVerdict};
use sentinel_util::text::quote_untrusted;

use super::{
    McpRelay, ServerLaunchConfig,
    error::{RelayError, RelayFailure},
};
use crate::{
    BackendError, format_error_chain, intent,
    intent::{InferredIntents, MAX_INTENTS},
    message::JsonRpcMessage,
};

impl McpRelay {
    /// Fails with the strictest verdict unless the guards allow `request` to be sent to `server`.
    pub(super) fn check_request(
        &self,
        server: &ServerLaunchConfig,
        request: &JsonRpcMessage,
    ) -> Result<(), RelayError> {
        let (name, inferred) = if request.method() == "tools/call" {
            let tool = request.get_string(&["params", "name"]).unwrap_or_default();
            (quote_untrusted(&tool), intent::infer_from_tool_call(&tool, &request.get_value(&["params", "arguments"])))
        } else {
            (
                quote_untrusted(request.method()),
                intent::infer_from_resource(request.get_string(&["params", "uri"]).as_deref()),
            )
        };

        let verdicts = self
            .collect_verdicts(server, &name, inferred)
            .map_err(|error| RelayFailure::evaluation_failed(format_error_chain(error)))?;
        let Some(verdict) = verdicts.into_iter().max_by_key(|verdict| (verdict.decision, verdict.unenforced_decision))
        else {
            return Ok(());
        };
        let id = server.id.as_str();
        let code = verdict.code.as_str();
        let is_allowed = verdict.decision == PolicyDecision::Allow;

        // Log only the code, because the verdict's message quotes the arguments.
        if !is_allowed || verdict.unenforced_decision.is_some() {
            // `waive` is logged for a refusal that is not enforced, as in monitor mode.
            let decision_name = if is_allowed { "waive" } else { verdict.decision.as_str() };
            tracing::info!(
                event = "decision",
                decision = decision_name,
                server = id,
                code,
                "[{id}] {decision_name} {name}: {code}"
            );
        }
        if is_allowed { Ok(()) } else { Err(verdict.into()) }
    }

    /// Returns a verdict for each intent in `inferred`, and the default action if the tool `name` is not recognized.
    fn collect_verdicts(
        &self,
        server: &ServerLaunchConfig,
        name: &str,
        inferred: InferredIntents,
    ) -> Result<Vec<GuardVerdict>, BackendError> {
        let build_verdict = |decision, unenforced_decision, message| GuardVerdict {
            decision,
            code: "call_unrecognised".into(),
            message,
            unenforced_decision,
        };
        if inferred.is_too_large() {
            let message = format!(
                "The call names over {MAX_INTENTS} commands, files and hosts, or their text exceeds the size limit. Make smaller calls."
            );
            return Ok(vec![build_verdict(PolicyDecision::Block, None, message)]);
        }

        let mut verdicts = Vec::new();
        if !inferred.is_recognized {
            let (settings, mode) = self.backend.get_settings()?;
            let is_monitor_override =
                mode == EnforcementMode::Monitor && settings.default_action != PolicyDecision::Allow;
            let unenforced_decision = is_monitor_override.then_some(settings.default_action);
            let policy_action = if is_monitor_override { PolicyDecision::Allow } else { settings.default_action };
            let decision = self.min_default_action.max(policy_action);
            let message = format!(
                "Sentinel cannot tell what the tool {name} would do, and the policy does not allow unrecognised calls."
            );
            verdicts.push(build_verdict(decision, unenforced_decision, message));
        }

        let context =
            LazyCell::new(|| ExecutionContext::new(&server.working_directory, &server.working_directory, &[]));
        for (intent, directory) in inferred.intents {
            let directory = directory.map(|directory| context.expand_tilde(&directory)).unwrap_or_default();
            verdicts.push(self.backend.check_intent(&intent, &server.working_directory.join(directory))?);
        }
        Ok(verdicts)
    }
}
