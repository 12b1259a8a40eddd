//! `sentinel test-alert`: posts a test message to the policy's webhook.

use anyhow::{Context as _, Result};
use sentinel_proxy::alert::webhook;
use serde_json::json;

use crate::cli::{
    context::CommandContext,
    runtime::{block_on, create_upstream_client},
};

const TEST_MESSAGE: &str =
    "Sentinel will post here when an agent needs an approval, and when a budget is nearly spent.";

pub(crate) fn run(context: &CommandContext) -> Result<()> {
    let config = context.policy.load_config()?;
    let url = config
        .policy
        .alerts
        .webhook
        .as_ref()
        .context("the policy has no webhook, webhook_env or webhook_file under [alerts]")?;
    block_on(async { webhook::post_message(&create_upstream_client(&config), url, TEST_MESSAGE).await })?;
    context.print_report(&json!({ "sent": true }), |_| "The webhook accepted the message.".into())
}
