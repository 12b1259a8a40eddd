//! `sentinel artifact`: finds or removes watermarks in a file through a separate service.

use std::{
    env, fs,
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use sentinel_config::{ResolvedConfig, home};
use sentinel_core::{policy::SecretString, refusal::PolicyDecision};
use sentinel_guard::{FileAccessMode, GuardIntent};
use sentinel_net::clients::artifact::{ArtifactClient, ArtifactClientConfig, MAX_FILE_BYTES};
use sentinel_util::text::escape_unprintable;
use serde_json::{Value, json};

use crate::cli::{
    context::CommandContext,
    error::{Failure, to_exit_code},
    output::{escape_path, format_count, format_fields},
    runtime::{block_on, create_upstream_client},
};

const KEY_VARIABLE: &str = "WATERMARKS_SERVER_API_KEY";

#[derive(clap::Args)]
#[command(after_help = "The service's key, if it requires one, is read from WATERMARKS_SERVER_API_KEY.")]
pub(crate) struct ArtifactArgs {
    #[command(subcommand)]
    command: ArtifactCommand,
    /// The service's URL
    #[arg(
        long,
        global = true,
        env = "WATERMARKS_SERVICE_URL",
        hide_env_values = true,
        default_value = "http://127.0.0.1:8765",
        value_name = "URL"
    )]
    service_url: String,
    /// Allow a service that is not on this machine
    #[arg(long, global = true)]
    allow_remote: bool,
    /// Allow the file to be uploaded to a remote service
    #[arg(long, global = true)]
    acknowledge_data_upload: bool,
    /// Timeout for each response, in seconds
    #[arg(
        long,
        global = true,
        default_value_t = 60,
        value_name = "SECONDS",
        value_parser = clap::value_parser!(u32).range(1..)
    )]
    timeout: u32,
}

#[derive(clap::Subcommand)]
enum ArtifactCommand {
    /// Check that the service responds, and list its capabilities
    Probe,
    /// List what the service finds in a file; exits with 2 if it finds anything
    Inspect {
        /// The file
        path: PathBuf,
    },
    /// Write a cleaned copy of a file
    Clean {
        /// The file, which is never changed
        path: PathBuf,
        /// The path of the copy, which must not exist
        #[arg(long, value_name = "FILE")]
        output: PathBuf,
        /// Confirm that you own the file, or may alter it
        #[arg(long)]
        confirm_authorized: bool,
    },
}

pub(crate) fn run(context: &CommandContext, args: ArtifactArgs) -> Result<ExitCode> {
    if args.allow_remote {
        context.require_owner()?;
    }
    let config = if context.is_inside_run() { ResolvedConfig::default() } else { context.policy.load_config()? };
    let client_config = ArtifactClientConfig {
        url: args.service_url.parse().map_err(anyhow::Error::msg).context("--service-url cannot be used")?,
        api_key: env::var(KEY_VARIABLE)
            .ok()
            .filter(|key| !key.trim().is_empty())
            .map(|key| SecretString::new(key.trim())),
        allow_remote: args.allow_remote,
        allow_upload: args.acknowledge_data_upload,
        timeout: Duration::from_secs(args.timeout.into()),
    };
    let (mut report, text) = block_on(async {
        let client = ArtifactClient::new(&create_upstream_client(&config), &config.policy.network, client_config)?;
        call_service(context, &client, args.command).await
    })?;

    report["evidence"] = false.into();
    context
        .print_report(&report, |_| format!("{text}\nThis is the service's claim, and is not recorded as evidence."))?;
    Ok(to_exit_code(report["flagged"] != true, Failure::CheckFailed))
}

/// Runs `command`, and returns its report as JSON and as text.
async fn call_service(
    context: &CommandContext,
    service: &ArtifactClient,
    command: ArtifactCommand,
) -> Result<(Value, String)> {
    Ok(match command {
        ArtifactCommand::Probe => {
            let report = service.fetch_capabilities().await?;
            let text = format!("{}\n[OK] The service is reachable.", format_fields(&report));
            (report, text)
        }
        ArtifactCommand::Inspect { path } => {
            let inspection = service.inspect_file(&get_file_name(&path), &read_allowed_file(context, &path)?).await?;
            let findings: String =
                inspection.findings.iter().map(|finding| escape_unprintable(finding) + "\n").collect();
            let verdict =
                if inspection.flagged { "[WARN] The service flags" } else { "[OK] The service finds nothing in" };
            (json!(inspection), format!("{findings}{verdict} {}.", escape_path(&path)))
        }
        ArtifactCommand::Clean { path, output, confirm_authorized } => {
            ensure!(confirm_authorized, "confirm with --confirm-authorized that you own the file, or may alter it");
            let format_exists_error =
                || format!("{} exists; a file is never cleaned in place, or over another", escape_path(&output));
            ensure!(output.symlink_metadata().is_err(), format_exists_error());
            require_access(context, &output, FileAccessMode::Write)?;
            let (cleaned, report) =
                service.clean_file(&get_file_name(&path), &read_allowed_file(context, &path)?).await?;
            ensure!(
                home::create_if_absent(&output, &cleaned, fs::metadata(&path)?.mode() & 0o777)?,
                format_exists_error()
            );
            let text = format!("[OK] Wrote {} ({}).", escape_path(&output), format_count(cleaned.len(), "byte"));
            (json!({ "output": output.to_string_lossy(), "bytes": cleaned.len(), "report": report }), text)
        }
    })
}

/// Reads the regular file at `path`. Fails if the guard blocks it or if it exceeds [`MAX_FILE_BYTES`].
fn read_allowed_file(context: &CommandContext, path: &Path) -> Result<Vec<u8>> {
    require_access(context, path, FileAccessMode::Read)?;
    let mut bytes = Vec::new();
    let format_read_error = || format!("cannot read {}", path.display());
    ensure!(fs::metadata(path).with_context(format_read_error)?.is_file(), "{} is not a file", path.display());
    fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(format_read_error)?;
    ensure!(bytes.len() <= MAX_FILE_BYTES, "{} is larger than {} MiB", path.display(), MAX_FILE_BYTES >> 20);
    Ok(bytes)
}

/// Fails if the guard blocks the access. Outside a run, typing the command counts as the owner's approval.
fn require_access(context: &CommandContext, path: &Path, operation: FileAccessMode) -> Result<()> {
    let verdict = context.check_intent(&GuardIntent::File { path: std::path::absolute(path)?, operation })?;
    let is_owner_approved = verdict.decision == PolicyDecision::ApprovalRequired && !context.is_inside_run();
    ensure!(verdict.decision == PolicyDecision::Allow || is_owner_approved, verdict.message);
    Ok(())
}

/// Returns only the file name, so that the directory is not disclosed to the service.
fn get_file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
